"""From a matrix of codes to bytes and back. The general-purpose compressors get one byte a code."""

import lzma
import math
import zlib
from typing import Literal

import brotli
import numpy as np

from pgolf.errors import require
from pgolf.formats import ans

Coder = Literal["zlib", "lzma", "brotli", "ans"]


def encode(codes: np.ndarray, coder: Coder) -> bytes:
    if coder == "ans":
        return ans.encode(codes)
    narrow = codes.astype(np.int8)
    assert np.array_equal(narrow, codes)
    if coder == "zlib":
        return zlib.compress(narrow.tobytes(), 9)
    if coder == "brotli":
        return brotli.compress(narrow.tobytes(), quality=11)
    # Preset 9's dictionary takes 674 MB for each thread, and is no use beyond the length of the data.
    preset = {"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": min(max(4096, codes.size), 1 << 26)}
    return lzma.compress(narrow.tobytes(), check=lzma.CHECK_NONE, filters=[preset])


def decode(stream: bytes, shape: tuple[int, int], coder: Coder) -> np.ndarray:
    """Never unpacks much more than `shape` holds, whatever the stream claims."""
    if coder == "ans":
        return ans.decode(stream, shape)
    size = math.prod(shape)
    if coder == "brotli":
        content = brotli.Decompressor().process(stream, output_buffer_limit=size + 1)
    else:
        content = (zlib.decompressobj() if coder == "zlib" else lzma.LZMADecompressor()).decompress(stream, size + 1)
    require(len(content) == size, "a matrix has the wrong number of codes")
    return np.frombuffer(content, np.int8).astype(np.int16).reshape(shape)
