"""What a pair of splits holds: documents, tokens, bytes, and the documents that are in both."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgolf.data.shards import TokenStream, read_blocks, split_documents
from pgolf.data.tokenizer import Tokenizer
from pgolf.system.progress import progress


@dataclass
class Counts:
    shards: int
    documents: int = 0
    tokens: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Survey:
    train: Counts
    val: Counts
    overlap: list[int]  # the validation documents, counted from 1, whose tokens are those of a training document


def survey(train: Sequence[Path], val: Sequence[Path], tokenizer: Tokenizer) -> Survey:
    """It remembers a digest of each validation document, and nothing of the training ones."""
    train_counts, val_counts = Counts(len(train)), Counts(len(val))
    numbers: dict[bytes, list[int]] = {}
    for number, digest in enumerate(_digests(val, tokenizer, val_counts), 1):
        numbers.setdefault(digest, []).append(number)
    overlap = [number for digest in _digests(train, tokenizer, train_counts) for number in numbers.pop(digest, [])]
    return Survey(train_counts, val_counts, sorted(overlap))


def _digests(shards: Sequence[Path], tokenizer: Tokenizer, counts: Counts) -> Iterator[bytes]:
    """One for each document, which is added to `counts` on the way."""
    total = len(TokenStream(shards, tokenizer.size))
    with progress("Counting") as advance:
        for block in read_blocks(shards, tokenizer.bos, tokenizer.size):
            documents = split_documents(block, tokenizer.bos)
            counts.documents += len(documents)
            counts.tokens += len(block)
            counts.bytes += int(tokenizer.target_bytes(block).sum())
            yield from (hashlib.sha256(document.data).digest() for document in documents)
            advance(counts.tokens / total)
