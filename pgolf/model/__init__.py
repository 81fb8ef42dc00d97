"""One language model, put together from mixers and an MLP."""
