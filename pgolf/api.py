"""Loading, quantizing and scoring from Python, without Hydra."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pgolf.data.tokenizer import Tokenizer
from pgolf.errors import UserError, require
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.loading import TOKENIZER, load_checkpoint
from pgolf.quant.calibration import Calibration
from pgolf.quant.waterfill import Waterfill
from pgolf.scoring.contexts import Sliding
from pgolf.scoring.score import Score, Validation
from pgolf.scoring.scorer import Scorer
from pgolf.system.files import default_cache, write_atomically
from pgolf.system.runtime import Runtime

Device = Literal["auto", "cpu", "cuda"]


def load(path: str | Path, *, tokenizer: str | Path | None = None, config_dir: str | Path | None = None) -> Checkpoint:
    """Open a float checkpoint, an artifact or a run folder. `config_dir` registers your own components."""
    return load_checkpoint(path, tokenizer, [Path(config_dir)] if config_dir else [])


def quantize(
    checkpoint: Checkpoint,
    path: str | Path,
    *,
    max_bytes: int,
    calibration: Literal["train", "self"] = "train",
    sequences: int = 128,
    seed: int = 1337,
    device: Device = "auto",
    config_dir: str | Path | None = None,
) -> Checkpoint:
    """Pack by water-filling into `path`, with the tokenizer beside it, and return that file as read back."""
    path, runtime, tokenizer = Path(path), Runtime(device), _tokenizer(checkpoint)
    beside = path.with_name(TOKENIZER)
    require(not beside.exists() or beside.read_bytes() == tokenizer.model, f"{beside} is another model's tokenizer")
    window = min(filter(None, [checkpoint.window, checkpoint.model.architecture.segment]))
    source = Calibration(calibration, sequences, window, temperature=0.8)
    quant = Waterfill(max_bytes, source)
    training = checkpoint.data.tokens("train", tokenizer, default_cache()) if quant.reads_training_text else None
    statistics = quant.measure(checkpoint.model, source.text(checkpoint.model, training, runtime, seed), runtime, seed)
    write_atomically(path, quant.pack(checkpoint, statistics, runtime).content)
    write_atomically(beside, tokenizer.model)
    return load(path, config_dir=config_dir)


def score(
    checkpoint: Checkpoint,
    val: str | Path | None = None,
    *,
    stride: int | None = None,
    temperature: float = 1.0,
    max_docs: int | None = None,
    device: Device = "auto",
) -> Score:
    """Score on the checkpoint's validation files, or on those that `val` matches: in disjoint or sliding windows."""
    data, tokenizer = checkpoint.data if val is None else replace(checkpoint.data, val=str(val)), _tokenizer(checkpoint)
    context = Sliding(checkpoint.window, temperature, max_docs, None, checkpoint.window if stride is None else stride)
    text = Validation.read(data.tokens("val", tokenizer, default_cache()), tokenizer, max_docs)
    scorer = Scorer(checkpoint.model, text, context, None, Runtime(device))
    return text.score(scorer.run().numpy(), scorer.window_positions().numpy())


def _tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise UserError("the checkpoint's tokenizer was not found; name it with load(path, tokenizer=FILE)")
    return checkpoint.tokenizer
