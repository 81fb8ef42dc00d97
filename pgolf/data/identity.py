"""Telling that two tokenizers' tokens are the same text."""

from itertools import pairwise

import numpy as np

from pgolf.data.tokenizer import Tokenizer
from pgolf.system.files import fingerprint

_DECODED_DOCUMENTS = 500  # of a longer text, about so many: every rank of every run decodes them


def text_fingerprint(tokens: np.ndarray, starts: np.ndarray, tokenizer: Tokenizer) -> str:
    """Of the number of documents, and of what evenly spaced ones decode to."""
    spans = list(pairwise([*starts.tolist(), len(tokens)]))
    sample = spans[:: 1 + len(spans) // _DECODED_DOCUMENTS]
    texts = (tokenizer.decode(tokenizer.text_tokens(tokens[start:end])) for start, end in sample)
    return fingerprint(len(spans), *(text.encode() for text in texts))
