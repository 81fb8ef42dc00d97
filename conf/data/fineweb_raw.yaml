# The challenge's documents, tokenized here. Without data.tokenizer, one is trained on the training documents.
defaults: [text, _self_]
_target_: pgolf.data.fineweb.FineWebDocuments
repository: willdepueoai/parameter-golf  # a data set on the Hugging Face Hub
folder: data          # where docs_selected.jsonl lies, or is downloaded to
train_shards: 80      # at most so many times 100,000,000 training tokens
val_bytes: 151080000  # validation must have these, within 0.1%; null does not check
val_targets: null
