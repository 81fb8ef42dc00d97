"""The reader of pgolf's packed files. docs/formats.md has the layout.

`pgolf decoder` prints this file for a record's script, so it imports nothing of pgolf, and every byte of it counts.
Decoding uses only integers and single float32 products and sums, so that every machine agrees.
"""

import hashlib
import io
import json
import lzma
import math
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import constriction
import numpy as np
import torch
from torch import Tensor

VERSION = 2
MODEL_MAGIC, MODULE_MAGIC = b"PGOLF\0", b"PGOLFS"  # with the description of a pgolf model, and without
PREFIX = struct.Struct("<6sH32s")  # magic, version, SHA-256 of all that follows
MAX_HEAD, MAX_WEIGHTS = 1 << 28, 1 << 30
_WEIGHTS_A_BYTE = 64  # of codes, for a larger model than that. Real ones have at most about 8

ANS_BITS = 24  # constriction's probabilities are multiples of 2⁻²⁴
ANS_RANGE = struct.Struct("<hh")
ANS_TABLES: dict[str, Any] = {
    "format": lzma.FORMAT_RAW,
    "filters": [{"id": lzma.FILTER_LZMA2, "dict_size": 4096, "lc": 0, "pb": 0}],
}

STEPS_PER_OCTAVE = 8
_MANTISSAS = np.array([256, 279, 304, 332, 362, 395, 431, 470], np.float32) / 256  # 2^(k/8)
_TAPS, _PATH = (0o103 >> 1, 0o024 >> 1), 128  # those that kernels/trellis searches


def unpack(path: str | Path) -> dict[str, Tensor]:
    content = Path(path).expanduser().read_bytes()
    version, head, streams = unseal(content, MODULE_MAGIC)
    _check(version == VERSION, f"it has format version {version}, which only pgolf.unpack reads")
    return read_tensors(*split_head(head), streams, module_matrix)


def unseal(content: bytes, magic: bytes) -> tuple[int, bytes, bytes]:
    """The version, the head, and the streams of codes."""
    _check(content.startswith(magic), "pgolf.pack did not write it; pgolf.load opens pgolf's own models")
    _, version, digest = PREFIX.unpack_from(content)
    _check(0 < version <= VERSION, f"it has format version {version}, and this reads up to {VERSION}: upgrade pgolf")
    body = content[PREFIX.size :]
    _check(hashlib.sha256(body).digest() == digest, "its checksum is wrong: it is cut or corrupt")
    reader = lzma.LZMADecompressor(memlimit=MAX_HEAD)
    head = reader.decompress(body, MAX_HEAD)
    _check(reader.eof, f"its head is cut, or longer than {MAX_HEAD:,} bytes")
    return version, head, reader.unused_data


def split_head(head: bytes) -> tuple[dict[str, Any], bytes]:
    """The index, and the bytes of the arrays that it lists."""
    index, _, arrays = head.partition(b"\0")
    return json.loads(index), arrays


def read_tensors(
    index: dict[str, Any], arrays: bytes, streams: bytes, decode: Callable[..., np.ndarray]
) -> dict[str, Tensor]:
    """`decode` gives a matrix's weights, as `module_matrix` does."""
    in_tensors = sum(abs(math.prod(shape)) for _, shape, *_ in index["tensors"])
    in_matrices = sum(abs(math.prod(shape)) for *_, matrices in index["tensors"] for shape, *_ in matrices)
    size, limit = max(in_tensors, in_matrices), max(MAX_WEIGHTS, _WEIGHTS_A_BYTE * len(streams))
    _check(size <= limit, f"the model would have {size:,} parameters; the limit is {limit:,}")
    next_array, next_stream = io.BytesIO(arrays).read, io.BytesIO(streams).read

    def read_array(dtype: str, shape: list[int]) -> np.ndarray:
        return np.frombuffer(bytearray(next_array(math.prod(shape) * np.dtype(dtype).itemsize)), dtype).reshape(shape)

    state: dict[str, Tensor] = {}
    places, coded = [], []
    for names, shape, dtype, stored_as, matrices in index["tensors"]:
        flat = torch.zeros(math.prod(shape), dtype=getattr(torch, dtype), device="cpu")
        is_rest = torch.ones_like(flat, dtype=torch.bool)
        for (rows, columns), strides, offset, encoding, listed, length in matrices:
            side = {key: read_array(*array) for key, array in listed.items()}
            coded.append((encoding, next_stream(length), (rows, columns), side))
            places.append((names[0], flat.as_strided((rows, columns), strides, offset)))
            is_rest.as_strided((rows, columns), strides, offset).fill_(False)
        if count := int(is_rest.count_nonzero()):
            stored = getattr(torch, stored_as)
            rest = torch.from_numpy(read_array("u1", [count * stored.itemsize])).view(stored).to(flat.dtype)
            flat = flat.masked_scatter_(is_rest, rest) if matrices else rest
        state |= dict.fromkeys(names, flat.view(shape))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for (name, place), weights in zip(places, pool.map(lambda matrix: decode(*matrix), coded), strict=True):
            _check(weights.shape == place.shape, f"a matrix of {name} has the wrong shape")
            _check(np.isfinite(weights).all(), f"{name} holds NaN or infinity")
            place.copy_(torch.from_numpy(weights))
    return state


def module_matrix(encoding: Any, stream: bytes, shape: tuple[int, int], side: dict[str, np.ndarray]) -> np.ndarray:
    """`pgolf.pack` writes only one encoding and one coder."""
    return trellis_weights(ans_decode(stream, shape), **side)


def ans_decode(stream: bytes, shape: tuple[int, int]) -> np.ndarray:
    """The inverse of `coders.ans_encode`. Its tables follow from the stored bytes in integers alone."""
    reader = lzma.LZMADecompressor(**ANS_TABLES)
    tables = reader.decompress(stream, sum(shape) + 256 * (ANS_RANGE.size + (1 << 16)) + 1)
    _check(reader.eof, "a table of the entropy coder is cut or too long")
    row_spreads, column_spreads = np.split(np.frombuffer(tables, np.uint8, sum(shape)), [shape[0]])
    order, bounds = ans_classes(row_spreads, column_spreads)
    coder = constriction.stream.stack.AnsCoder(np.frombuffer(reader.unused_data, "<u4").astype(np.uint32))
    codes, position = np.empty(len(order), np.int16), sum(shape)
    for members in np.split(order, bounds):
        low, high = ANS_RANGE.unpack_from(tables, position)
        roots = np.frombuffer(tables, np.uint8, high - low + 1, position + ANS_RANGE.size)
        position += ANS_RANGE.size + len(roots)
        codes[members] = low + coder.decode(ans_model(roots), len(members)) if high > low else low
    return codes.reshape(shape)


def ans_classes(row_spreads: np.ndarray, column_spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices in order of class, and where in them each class after the first begins."""
    classes = (row_spreads[:, None] + column_spreads).ravel()
    counts = np.convolve(np.bincount(row_spreads), np.bincount(column_spreads))
    return np.argsort(classes, kind="stable"), np.cumsum(counts[counts > 0])[:-1]


def ans_frequencies(roots: np.ndarray) -> np.ndarray:
    """Each symbol's share of 2²⁴, at least 1, from the square roots of their counts."""
    counts = roots.astype(np.int64) ** 2
    shares = 1 + counts * ((1 << ANS_BITS) - len(counts)) // counts.sum()
    shares[counts.argmax()] += (1 << ANS_BITS) - shares.sum()
    return shares


def ans_model(roots: np.ndarray) -> "constriction.stream.model.Categorical":
    # constriction gives every symbol 1 and divides the rest in proportion. These whole numbers add up to exactly that
    # rest, so it has nothing to round.
    return constriction.stream.model.Categorical((ans_frequencies(roots) - 1).astype(np.float64), perfect=False)


def trellis_weights(codes: np.ndarray, common: np.ndarray | None = None, **steps: np.ndarray) -> np.ndarray:
    weights = trellis_points(codes) * trellis_steps(**steps)
    return weights if common is None else weights + common


def trellis_points(codes: np.ndarray) -> np.ndarray:
    """The points of a matrix whose paths run up and to the right along its anti-diagonals."""
    rows, columns = codes.shape
    u = 2 * codes.astype(np.int32)
    along = np.minimum.outer(np.arange(rows, dtype=np.int32)[::-1], np.arange(columns, dtype=np.int32))
    row, column = np.nonzero(along & (_PATH - 1) == 0)  # where paths start; all of them then advance together
    state = np.zeros(len(row), np.int32)
    for _ in range(_PATH):
        u[row, column] = point = u[row, column] ^ -(state & 1)
        state = (state >> 1) ^ (point & 1) * _TAPS[0] ^ (point >> 1 & 1) * _TAPS[1]
        goes_on = (row > 0) & (column < columns - 1)
        row, column, state = row[goes_on] - 1, column[goes_on] + 1, state[goes_on]
    return u.astype(np.float32) + 0.5


def trellis_steps(unit: np.ndarray, row_steps: np.ndarray, column_steps: np.ndarray) -> np.ndarray:
    """Each weight's step: `unit` times 2^((row's + column's) / 8)."""
    exponent = np.arange(512)
    table = np.ldexp(_MANTISSAS[exponent % STEPS_PER_OCTAVE], exponent // STEPS_PER_OCTAVE) * unit
    return table[row_steps.astype(np.int16)[:, None] + column_steps]


def _check(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
