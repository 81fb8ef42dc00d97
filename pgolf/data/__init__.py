"""From text to tokens: documents, tokenizers, shards and batches."""
