defaults:
  - common
  - data: text
  - _self_
  - override hydra/job_logging: none

out: data/${now:%Y-%m-%d_%H-%M-%S_%f}  # gets datasets/ and tokenizers/, as in the challenge's data/
vocab_size: 8192         # of a tokenizer that is trained, which is when data.tokenizer is null
shard_tokens: 100000000
workers: null            # threads that tokenize; null is one for each core
