"""Training batches. Step n always reads the same windows, however many ranks divide them."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import torch
from torch import Tensor

from pgolf.data.shards import TokenStream
from pgolf.system import ranks


def batches(
    stream: TokenStream, rows: int, window: int, device: torch.device, streams: bool = False, first_step: int = 0
) -> Generator[Tensor, None, None]:
    """This rank's share of each step's rows, as (share, window + 1) tokens. The next is read while one is in use.

    Rows follow one another through the text, unless `streams`: then each goes on from where it was in the last step.
    """
    mine = ranks.share(rows)
    row_stride = len(stream) // rows if streams else window
    step_stride = window if streams else rows * window

    def read(step: int) -> Tensor:
        starts = [row * row_stride + step * step_stride for row in mine]
        batch = torch.from_numpy(np.array([stream.read(start, window + 1) for start in starts], np.int64))
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # a new thread starts on device 0
            return batch.pin_memory()

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, first_step)
        for step in count(first_step + 1):
            batch, upcoming = upcoming.result(), reader.submit(read, step)
            yield batch.to(device, non_blocking=True)
