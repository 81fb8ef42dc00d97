"""Honest bytes, disjoint splits and size: the rules that need no model."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from pgolf.data.shards import TokenStream
from pgolf.data.sources import Source
from pgolf.data.tokenizer import Tokenizer
from pgolf.errors import UserError, require
from pgolf.quant.artifact import CAP, within_cap
from pgolf.scoring.audit.verdicts import Status, Verdict
from pgolf.scoring.score import Validation

_BLOCK = 1 << 24  # training tokens in memory at once


def honest_bytes(text: Validation, tokenizer: Tokenizer) -> Verdict:
    """Against SentencePiece's decoder, which shares nothing with the rule that counts. Fewer bytes only cost."""
    counted = np.add.reduceat(text.target_bytes, text.document_starts, dtype=np.int64)
    decoded = np.array([len(tokenizer.decode(document).encode()) for document in _documents(text)])
    evidence = f"{counted.sum():,} bytes are counted, and the decoded text has {decoded.sum():,}"
    if len(inflated := np.flatnonzero(counted > decoded)):
        first = inflated[0]
        evidence += f"; document {first + 1:,} counts {counted[first]:,} for {decoded[first]:,}"
    return Verdict("honest bytes", Status.of(not len(inflated)), evidence)


def disjoint_splits(text: Validation, data: Source, tokenizer: Tokenizer, cache: Path) -> Verdict:
    """Documents are compared as tokens, so copies that differ only in what the tokenizer drops are found too."""
    numbers = {document.tobytes(): number for number, document in enumerate(_documents(text), 1) if len(document) > 1}
    shared, total = set(), 0
    try:
        for file in data.files("train", cache):  # or FineWeb would be downloaded for this alone
            require(file.exists(), f"{file} is not here")
        for document in _split(data.tokens("train", tokenizer, cache), tokenizer.bos):
            total += 1
            if number := numbers.get(document.tobytes()):
                shared.add(number)
    except UserError as error:
        return Verdict("disjoint splits", Status.NOT_CHECKED, f"the training text cannot be read: {error}")
    evidence = f"{len(shared):,} of {len(text.document_starts):,} validation documents are among {total:,} for training"
    first = f"; the first is document {min(shared):,}" if shared else ""
    return Verdict("disjoint splits", Status.of(not shared), evidence + first)


def size(artifact_bytes: int | None, code_bytes: int | None) -> Verdict:
    if artifact_bytes is None:
        return Verdict("size", Status.NOT_CHECKED, "this is a float checkpoint; quantize it first")
    total = artifact_bytes + (code_bytes or 0)
    code = "and the code is not counted here" if code_bytes is None else f"and {total:,} with the code"
    evidence = f"the artifact has {artifact_bytes:,} bytes, {code}; the cap is {CAP:,}"
    return Verdict("size", Status.of(within_cap(total)), evidence)


def _documents(text: Validation) -> Iterator[np.ndarray]:
    return (text.tokens[start:end] for start, end in pairwise([*text.document_starts.tolist(), len(text.tokens)]))


def _split(stream: TokenStream, bos: int) -> Iterator[np.ndarray]:
    rest = np.empty(0, np.uint16)
    for start in range(0, len(stream), _BLOCK):
        tokens = np.concatenate([rest, stream.read(start, min(_BLOCK, len(stream) - start))])
        *whole, rest = np.split(tokens, 1 + np.flatnonzero(tokens[1:] == bos))
        yield from whole
    yield rest
