"""The scorer's rate on one GPU, in targets a second.

    python benchmarks/scoring.py [--targets N] eval=stream ttt=none [compile=true]

The overrides apply on top of experiment=hybrid7_minute. Tokens are random. The text is scored twice, and the second
pass is timed: the first compiles.
"""

import argparse
import time

import numpy as np
import torch
from recipes import configured, random_model, random_tokens

from pgolf.scoring.score import Validation
from pgolf.scoring.scorer import Scorer


def prepare(overrides, targets):
    config = configured(overrides)
    model, tokens = random_model(config.model), random_tokens(config.model, [targets + 1]).numpy().astype(np.uint16)
    text = Validation(tokens, np.ones(targets, np.int16), np.union1d([0], np.flatnonzero(tokens[:-1] == 1)), 0)
    scorer = Scorer(model, text, config.eval, config.ttt, config.runtime)
    start, began = scorer.state_dict(), time.perf_counter()
    scorer.run()
    print(f"first pass {time.perf_counter() - began:.1f} s")
    scorer.load_state_dict(start)
    return scorer


def report(scorer):
    torch.cuda.synchronize()
    began = time.perf_counter()
    rate = len(scorer.run()) / (time.perf_counter() - began)
    print(f"{rate / 1e6:.3f} M targets/s, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", type=int, default=4096 * (1 + 32 * 24))
    arguments, overrides = parser.parse_known_args()
    print(torch.cuda.get_device_name(), "torch", torch.__version__, *overrides)
    report(prepare(overrides, arguments.targets))
