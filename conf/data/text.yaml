# Your own text: JSONL with a document on each line, or text files of one document each; plain, .gz or .xz.
_target_: pgolf.data.sources.Text
train: null      # a glob
val: null        # a glob
tokenizer: null  # a SentencePiece model; null trains one on the training documents
field: text      # the key of the text in JSONL
caseops: false   # fold capitals into markers before tokenizing; a named tokenizer must agree
