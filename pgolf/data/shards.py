"""The challenge's shards: 256 little-endian int32 (magic, version, token count, zeros), then uint16 tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from pgolf.errors import require

_MAGIC, _VERSION, _HEADER_BYTES = 20240520, 1, 1024
_SHARD_TOKENS = 100_000_000


def write_shards(
    documents: Iterable[np.ndarray], folder: Path, shard_tokens: int = _SHARD_TOKENS, prefix: str = ""
) -> None:
    """Every shard but the last is full, so a document may straddle two."""
    buffer, filled, written = np.empty(shard_tokens, "<u2"), 0, 0

    def flush() -> None:
        header = np.zeros(_HEADER_BYTES // 4, "<i4")
        header[:3] = _MAGIC, _VERSION, filled
        with (folder / f"{prefix}{written:06d}.bin").open("wb") as file:
            file.writelines([header.data, buffer[:filled].data])

    for tokens in documents:
        while len(tokens):
            head, tokens = np.split(tokens, [shard_tokens - filled])
            buffer[filled : filled + len(head)] = head
            filled += len(head)
            if filled == shard_tokens:
                flush()
                filled, written = 0, written + 1
    if filled:
        flush()


class TokenStream:
    """Shards end to end, by memory map. A sidecar runs parallel to them, with the bytes of each token."""

    def __init__(self, files: Sequence[Path], vocab_size: int, sidecar: "TokenStream | None" = None) -> None:
        self._files, self._vocab_size, self.sidecar = files, vocab_size, sidecar
        self._shards = [_map(file) for file in files]
        self._starts = [0, *accumulate(map(len, self._shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` tokens from `start` on, going round again at the end."""
        tokens, filled = np.empty(count, np.uint16), 0
        while filled < count:
            position = (start + filled) % len(self)
            index = bisect_right(self._starts, position) - 1
            part = self._shards[index][position - self._starts[index] :][: count - filled]
            require(
                (largest := part.max()) < self._vocab_size,
                f"{self._files[index]} holds token {largest}, but the tokenizer has {self._vocab_size} pieces",
            )
            tokens[filled : filled + len(part)] = part
            filled += len(part)
        return tokens


def _map(path: Path) -> np.ndarray:
    size, header = path.stat().st_size, np.fromfile(path, "<i4", 3).tolist()
    require(header[:2] == [_MAGIC, _VERSION], f"{path} is not a shard (text files need data=text)")
    require(size >= _HEADER_BYTES, f"{path} is cut off inside its header")
    expected = _HEADER_BYTES + 2 * header[2]
    require(size == expected, f"{path} is cut or corrupt: it has {size:,} bytes, and its header implies {expected:,}")
    return np.memmap(path, "<u2", "r")[_HEADER_BYTES // 2 :]
