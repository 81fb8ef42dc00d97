"""logs/RUN_ID.txt: a run in the words of the challenge's baseline, which are what reviewers search a log for."""

import json
import math
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pgolf.formats.loading import load_checkpoint
from pgolf.pipeline.config import Config, Job
from pgolf.runs.layout import CURVES, DOCUMENTS, LOG, RESULT
from pgolf.submission.clocks import Clocks
from pgolf.submission.variables import UNREAD


@contextmanager
def logging_for_review(job: Job, source: bytes) -> Iterator[None]:
    """`source` is the script's. The file is appended to, so that a RUN_ID which is used again loses nothing."""
    config = job.config
    path = Path("logs", f"{os.environ.get('RUN_ID') or uuid.uuid4()}.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", buffering=1) as file:

        def say(line: object) -> None:
            print(line, flush=True)
            print(line, file=file)

        print(
            source.decode(),
            f"Running Python {sys.version}",
            f"Running PyTorch {torch.__version__}",
            sep="\n",
            file=file,
        )
        if shutil.which("nvidia-smi"):
            print(subprocess.run("nvidia-smi", capture_output=True, text=True).stdout, file=file)
        say(f"log:{path} run_folder:{job.folder} seed:{config.seed}")
        for name in filter(os.environ.get, UNREAD):
            say(f"{name} is set, and this script does not read it; --help lists its settings")
        try:
            yield
        finally:
            if (job.folder / LOG).exists():
                file.write((job.folder / LOG).read_text("utf-8"))
        result = json.loads((job.folder / RESULT).read_bytes())
        file.writelines(f"{line}\n" for line in _steps(job.folder, config, result))
        for line in (*_text(job.folder, config, result), *_outcome(config, result, len(source))):
            say(line)


def _steps(folder: Path, config: Config, result: dict[str, Any]) -> Iterator[str]:
    lines = (folder / CURVES).read_bytes().splitlines() if result["steps"] else []
    for point in map(json.loads, lines):
        step = _step(point["step"], config, result)
        yield f"{step} train_loss:{point['loss']:.4f} {_times(point['step'], point['seconds'])}"


def _text(folder: Path, config: Config, result: dict[str, Any]) -> Iterator[str]:
    tokenizer = load_checkpoint(folder, prefer_float=True).tokenizer
    assert tokenizer
    yield f"train_shards: {len(config.data.shards('train', tokenizer, config.cache))}"
    yield f"val_tokens: {result['val_targets']}"
    yield f"total_docs:{len((folder / DOCUMENTS).read_bytes().splitlines()) - 1}"


def _outcome(config: Config, result: dict[str, Any], code_bytes: int) -> Iterator[str]:
    steps, seconds, stages = result["steps"], result["train_seconds"], result["stages"]
    partial = f" (partial: the {result['partial']})" if result["partial"] else ""
    yield f"{_step(steps, config, result)} {_score(stages[0], 4)} {_times(steps, seconds)}{partial}"
    if steps != config.train.steps:
        yield f"stopping_early: wallclock_cap train_time:{1000 * seconds:.0f}ms {_step(steps, config, result)}"
    yield f"Code size: {code_bytes} bytes"
    if config.quant:
        chain = " > ".join(stage["name"] for stage in stages[1:])
        yield f"The labels int8 and zlib are the baseline's; quant says how this model is stored. Scored: {chain}"
        yield f"Total submission size int8+zlib: {result['artifact_bytes'] + code_bytes} bytes"
        yield f"total_eval_time:{Clocks.of(result, config.quant.reads_training_text).evaluation_customary:.1f}s"
        yield f"final_int8_zlib_roundtrip_exact {_score(stages[-1], 8)}{partial}"


def _step(step: int, config: Config, result: dict[str, Any]) -> str:
    return f"step:{step}/{config.train.steps or result['steps']}"


def _times(step: int, seconds: float) -> str:
    return f"train_time:{1000 * seconds:.0f}ms step_avg:{1000 * seconds / max(step, 1):.2f}ms"


def _score(stage: dict[str, Any], decimals: int) -> str:
    figures = {key: math.nan if stage[key] is None else stage[key] for key in ("val_loss", "val_bpb")}
    return " ".join(f"{key}:{figure:.{decimals}f}" for key, figure in figures.items())
