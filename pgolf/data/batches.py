"""Training batches. Step n always reads the same windows, however many ranks divide them."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from pgolf.data.loaders import Sequential, Streams
from pgolf.data.shards import TokenStream
from pgolf.errors import require
from pgolf.system import ranks


class Batches:
    """The windows at `starts`, in turn. The next batch, expected to have `rows` too, is read while one is in use."""

    def __init__(
        self, stream: TokenStream, starts: Iterator[int], rows: int, window: int, device: torch.device
    ) -> None:
        self._stream, self._starts, self._window, self._device = stream, starts, window, device
        self._drawn: list[int] = []  # starts that no step has taken yet
        self._reader = ThreadPoolExecutor(1)
        self._upcoming = self._reader.submit(self._read, rows)
        self._rows = rows

    def take(self, rows: int) -> Tensor:
        """This rank's share of the next `rows` windows, as (share, window + 1) tokens."""
        batch = self._upcoming.result()
        if rows != self._rows:
            batch, self._rows = self._read(rows), rows
        del self._drawn[:rows]
        self._upcoming = self._reader.submit(self._read, rows)
        return batch.to(self._device, non_blocking=True)

    def close(self) -> None:
        self._reader.shutdown()

    def _read(self, rows: int) -> Tensor:
        self._drawn += islice(self._starts, max(0, rows - len(self._drawn)))
        require(len(self._drawn) >= rows, "train.loader ran out of windows: its method starts must never end")
        windows = [self._stream.read(self._drawn[row], self._window + 1) for row in ranks.share(rows)]
        batch = torch.from_numpy(np.array(windows, np.int64))
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):  # a new thread starts on device 0
            return batch.pin_memory()


def batches(
    stream: TokenStream, rows: int, window: int, device: torch.device, streams: bool = False, first_step: int = 0
) -> Generator[Tensor, None, None]:
    """Batches of one size. Rows follow one another through the text, unless they are `streams`."""
    starts = (Streams() if streams else Sequential()).starts(stream.shards, window, rows)
    with closing(Batches(stream, islice(starts, first_step * rows, None), rows, window, device)) as reader:
        while True:
            yield reader.take(rows)
