"""Training batches. Step n always reads the same windows, however many ranks divide them."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import torch
from torch import Tensor

from pgolf import ranks
from pgolf.data.shards import TokenStream


def batches(stream: TokenStream, rows: int, window: int, device: torch.device) -> Generator[Tensor, None, None]:
    """This rank's share of each step's rows, as (share, window + 1) tokens. The next is read while one is in use."""
    mine = ranks.share(rows)

    def read(step: int) -> Tensor:
        tokens = stream.read((step * rows + mine.start) * window, len(mine) * window + 1)
        batch = torch.from_numpy(tokens.astype(np.int64)).unfold(0, window + 1, window).contiguous()
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # a new thread starts on device 0
            return batch.pin_memory()

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, 0)
        for step in count(1):
            batch, upcoming = upcoming.result(), reader.submit(read, step)
            yield batch.to(device, non_blocking=True)
