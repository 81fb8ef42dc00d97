"""The scorer's steady rate on one GPU, in targets a second.

    python benchmarks/scoring.py eval=stream ttt=none [compile=true]

The overrides apply on top of experiment=hybrid7_minute. Tokens are random. The first chunks, which compile and warm
the lanes, are left out.
"""

import sys
import time

import numpy as np
import torch
from recipes import configured, random_model, random_tokens

from pgolf.scoring.score import Validation
from pgolf.scoring.scorer import Scorer

TARGETS, WARM_UP = 32 * 4096 * 24, 4


def prepare(overrides):
    config = configured(overrides)
    tokens = random_tokens(config.model, [TARGETS + 1]).numpy().astype(np.uint16)
    text = Validation(tokens, np.ones(TARGETS, np.int16), np.union1d([0], np.flatnonzero(tokens[:-1] == 1)), 0)
    scorer = Scorer(random_model(config.model), text, config.eval, config.ttt, config.runtime)
    for _ in range(WARM_UP):
        scorer.step()
    return scorer


def report(scorer, steps=16):
    chunks = scorer.chunks[scorer.done : scorer.done + steps]
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in chunks:
        scorer.step()
    torch.cuda.synchronize()
    rate = sum(window.targets for chunk in chunks for window in chunk) / (time.perf_counter() - began)
    print(f"{rate / 1e6:.3f} M targets/s, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__, *sys.argv[1:])
    report(prepare(sys.argv[1:]))
