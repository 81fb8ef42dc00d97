"""Sampling, GPTQ and the bigram blend on one GPU, each timed after a short warm-up.

    python benchmarks/stages.py CHECKPOINT

The checkpoint must name its data and tokenizer. A run's result.json has the times of whole stages.
"""

import sys
import time

import torch
from recipes import configured

from pgolf.formats.loading import load_checkpoint
from pgolf.model.sampling import sample
from pgolf.scoring.blends import blended
from pgolf.scoring.score import Validation
from pgolf.scoring.scorer import Scorer


def timed(label, work, warm_up=None):
    (warm_up or work)()
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    print(f"{time.perf_counter() - began:8.3f} s  {label}")
    return result


def main(path):
    checkpoint, config = load_checkpoint(path, prefer_float=True), configured(["blend=bigram"])
    model, tokenizer, quant, runtime = checkpoint.model, checkpoint.tokenizer, config.quant, config.runtime

    fast, first, draws = model.for_runtime(runtime), torch.arange(32).cuda(), torch.rand(32, 4095).cuda()
    written = timed(
        "sampling 32 × 4096", lambda: sample(fast, first, draws, 0.8), lambda: sample(fast, first, draws[:, :8], 1)
    )
    hessians = timed("Hessians of that text", lambda: quant.measure(model, written, runtime, 0))
    timed("GPTQ", lambda: quant.encode(model, hessians, runtime), lambda: torch.linalg.cholesky(torch.eye(9).cuda()))

    text = Validation.read(checkpoint.data.tokens("val", tokenizer, config.cache), tokenizer, None)
    nats = timed(
        "scoring in windows",
        Scorer(model, text, config.eval, None, runtime).run,
        Scorer(model, text, config.eval, None, runtime).run,
    ).cuda()
    tokens = torch.from_numpy(text.tokens.astype("int64")).cuda()
    timed("the bigram blend", lambda: blended(config.blend, tokens, nats, None, tokenizer.size))


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    main(sys.argv[1])
