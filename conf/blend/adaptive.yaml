# Mix the model with the longest earlier match and with bigram counts, in shares learned from the text scored so far.
_target_: pgolf.scoring.blends.adaptive.Adaptive
lengths: 6    # matches of 1, 2, 4, 8, 16 and 32 tokens
batch: 65536  # the most targets between updates; batches start at 64 and grow with the text scored
