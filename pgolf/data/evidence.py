"""What a shard's own tokens and sidecar say about the tokenizer that made it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pgolf.data.caseops import is_folded
from pgolf.data.shards import TokenStream, split_documents
from pgolf.data.sidecars import read_sidecars, sidecar_of
from pgolf.data.tokenizer import Tokenizer

_GLANCE, _CLOSE_LOOK = 1 << 11, 1 << 16  # tokens: a fault in the first must hold in the second, past any odd document
_STRAY_SHARE = 0.005  # normalising twice can change a few characters
_CUT_WORD = 24  # tokens at either end are not judged: a part of a word may be spelled otherwise
_STRAYS_PER_BREAK = 4  # and so may what is beside an unknown piece
_CAPITAL_MARKERS = np.arange(4, 7)  # their tokens in a CaseOps tokenizer
_MARKER_SHARE = 0.01
_CASEOPS = "holds CaseOps tokens: they need their own tokenizer, and data.caseops=true"


def mismatch(shards: Sequence[Path], tokenizer: Tokenizer) -> str | None:
    """Why these shards are not this tokenizer's, if the start of one shows it."""
    if shards and not tokenizer.caseops and is_folded(tokenizer.decode(_start(shards, tokenizer, _CLOSE_LOOK))):
        return f"{shards[0]} {_CASEOPS}"
    for shard in shards:
        if _fault(shard, tokenizer, _GLANCE) and (fault := _fault(shard, tokenizer, _CLOSE_LOOK)):
            return f"{shard} {fault}"
    return None


def _fault(shard: Path, tokenizer: Tokenizer, count: int) -> str | None:
    tokens = _start([shard], tokenizer, count)
    if len(tokens) < 2:
        return None
    if not tokenizer.caseops and _holds_markers(shard, tokens, tokenizer):
        return _CASEOPS
    first = 0 if tokens[0] == tokenizer.bos else _CUT_WORD
    last = len(tokens) - min(_CUT_WORD, len(tokens) // 4)
    strays, breaks, start = 0, 1, 0
    for document in split_documents(tokens, tokenizer.bos):
        judged = tokenizer.text_tokens(document[max(0, first - start) : max(0, last - start)])
        strays += (Counter(judged.tolist()) - Counter(tokenizer.respell(document))).total()
        inner = document[1:-1]  # an EOS at the end breaks nothing
        breaks += len(inner) - len(tokenizer.text_tokens(inner))
        start += len(document)
    if strays <= _STRAY_SHARE * len(tokens) + _STRAYS_PER_BREAK * breaks:
        return None
    return (
        f"was made with another tokenizer: decoded and encoded again, {strays:,} of its first {len(tokens):,} tokens "
        "do not come back. Name the one that made it with data.tokenizer="
    )


def _holds_markers(shard: Path, tokens: np.ndarray, tokenizer: Tokenizer) -> bool:
    """Whether the markers' tokens are common, and are no text: control characters here, or nothing to a sidecar."""
    pieces = tokenizer.text_tokens(_CAPITAL_MARKERS[: max(0, tokenizer.size - 4)])
    marking = np.isin(tokens, pieces)
    if marking.mean() < _MARKER_SHARE:
        return False
    if tokenizer.decode(pieces) == "\0\1\2":
        return True
    return sidecar_of(shard).is_file() and not read_sidecars([shard]).read(0, len(tokens))[marking].any()


def _start(shards: Sequence[Path], tokenizer: Tokenizer, count: int) -> np.ndarray:
    stream = TokenStream(shards, tokenizer.size)
    return stream.read(0, min(len(stream), count))
