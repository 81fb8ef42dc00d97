"""The stages of a run. Each leaves its files in the run folder and its figures in the results."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from pgolf import ranks
from pgolf.checkpoint import Checkpoint, checksum
from pgolf.data.shards import TokenStream
from pgolf.errors import UserError
from pgolf.files import fingerprint, write_atomically
from pgolf.loading import ARTIFACT, CHECKPOINT, TOKENIZER
from pgolf.model.language_model import LanguageModel
from pgolf.progress import log
from pgolf.quant.artifact import read_artifact
from pgolf.quant.calibration import Statistics
from pgolf.quant.quantizer import Quantizer, tensor_report
from pgolf.report.layout import RESUME
from pgolf.report.results import Results
from pgolf.runtime import Runtime
from pgolf.scoring.blends import Blend, blended
from pgolf.scoring.contexts import Context
from pgolf.scoring.learner import Adaptation
from pgolf.scoring.score import Score, Validation
from pgolf.scoring.scorer import Scorer
from pgolf.training.loop import Training, train
from pgolf.training.optimizers import MuonAdam
from pgolf.training.saving import Saver
from pgolf.training.schedule import Schedule

SHARED = ".shared"  # in a sweep's folder


@dataclass
class Stages:
    results: Results
    runtime: Runtime
    seed: int
    sweep: Path | None
    config_dirs: list[Path]
    earlier: dict[str, Any] = field(default_factory=dict)  # the result of an earlier attempt at this run

    def __post_init__(self) -> None:
        self._stage_began = time.perf_counter()

    def train(self, checkpoint: Checkpoint, tokens: TokenStream, schedule: Schedule, optim: MuonAdam) -> Checkpoint:
        """`checkpoint` holds the outline of the model. Whatever an earlier attempt saved is not done again."""
        results, began = self.results, time.perf_counter()
        if ranks.from_first((results.folder / CHECKPOINT).exists):
            log.info(f"Training had finished: going on from {CHECKPOINT}")
            checkpoint = replace(checkpoint, model=Checkpoint.read(results.folder / CHECKPOINT, self.config_dirs).model)
            results.note(**{key.name: self.earlier.get(key.name) for key in fields(Training)})
            results.save()
        else:
            torch.manual_seed(self.seed)
            checkpoint = replace(checkpoint, model=LanguageModel(checkpoint.model.architecture))
            saver = Saver(results.folder / RESUME, results.result["inputs"])
            with saver, self.fitting_in_memory("a step", "train.micro_batch_tokens"):
                training = train(checkpoint.model, tokens, schedule, optim, self.runtime, results.curve, saver=saver)
                results.note(**asdict(training))
                results.save()  # first: a later attempt that finds the checkpoint needs these figures
                self.save(checkpoint)
        ranks.from_first(lambda: (results.folder / RESUME).unlink(missing_ok=True))
        # The first stage's seconds include all of training, whichever attempt spent them.
        spent = results.result["warmup_seconds"] + results.result["train_seconds"]
        self._stage_began -= max(0, spent - (time.perf_counter() - began))
        return checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        ranks.from_first(lambda: checkpoint.save(self.results.folder / CHECKPOINT))

    def quantize(self, checkpoint: Checkpoint, quant: Quantizer, training: TokenStream | None) -> Checkpoint:
        """Returns the artifact as read back from its file."""
        model, folder, began = checkpoint.model, self.results.folder, time.perf_counter()
        statistics: Statistics = {}
        if calibration := quant.calibration:
            source = calibration.source == "train" and (checkpoint.data, training and len(training))
            statistics = self._shared(
                "calibration",
                model,
                (type(quant), calibration, source, self.seed),
                lambda: quant.measure(
                    model, calibration.text(model, training, self.runtime, self.seed), self.runtime, self.seed
                ),
            )
        calibrated = time.perf_counter()

        def write() -> None:
            artifact = quant.pack(checkpoint, statistics, self.runtime)
            assert checkpoint.tokenizer
            write_atomically(folder / TOKENIZER, checkpoint.tokenizer.model)
            write_atomically(folder / ARTIFACT, artifact.content)
            self.results.tensors(tensor_report(model, artifact))

        ranks.from_first(write)
        packed = time.perf_counter()
        decoded = read_artifact(folder / ARTIFACT, self.config_dirs)
        self.results.note(
            calibration_seconds=calibrated - began,
            packing_seconds=packed - calibrated,
            decoding_seconds=time.perf_counter() - packed,
        )
        return decoded

    def score(
        self,
        name: str,
        checkpoint: Checkpoint,
        text: Validation,
        context: Context,
        ttt: Adaptation | None = None,
        blend: Blend | None = None,
    ) -> None:
        """With a blend, that is a stage of its own after this one."""
        began, device = time.perf_counter(), self.runtime.torch_device
        tokens = torch.from_numpy(text.tokens.astype(np.int64)).to(device)
        hints = blend.hints(tokens) if blend else None

        def run() -> dict[str, Tensor]:
            nonlocal began
            scorer = Scorer(checkpoint.model, text, context, ttt, self.runtime, hints)
            if scorer.learner.remembers and len(scorer.chunks) == 1:
                log.warning("TTT scores nothing after an update: the text is one chunk. Make its chunks smaller.")
            self.results.note(order="strict" if scorer.strictly_ordered else "customary")
            warming = time.perf_counter()
            scorer.warm_up()
            self.results.note(score_warmup_seconds=time.perf_counter() - warming)
            began += time.perf_counter() - warming
            scored = {"nats": scorer.run(), "positions": scorer.window_positions()}
            return scored | ({} if hints is None else {"hint_nats": scorer.hint_nats()})

        self.results.note(order="strict", val_fingerprint=text.fingerprint)
        with self.fitting_in_memory("scoring", "ttt.documents" if hasattr(ttt, "documents") else "eval.batch"):
            scored = run() if ttt else self._shared("score", checkpoint.model, (text.fingerprint, context, blend), run)
        positions = scored.pop("positions").numpy()
        self._close(name, text.score(scored["nats"].numpy(), positions), began, checkpoint)
        if blend:
            on_device = {key: nats.to(device) for key, nats in scored.items()}
            vocab_size = checkpoint.model.embed.num_embeddings
            with self.fitting_in_memory("the blend", "blend.batch"):
                nats = blended(blend, tokens, on_device["nats"], on_device.get("hint_nats"), vocab_size, hints)
            if torch.equal(nats, on_device["nats"]):
                log.warning("The blend changed no loss. One that learns between batches needs a smaller blend.batch.")
            self._close("blend", text.score(nats.cpu().numpy(), positions), self._stage_began, checkpoint)

    @contextmanager
    def fitting_in_memory(self, what: str, setting: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            folder, cause = self.results.folder, str(error).partition("\n")[0]
            advice = f"lower {setting}"
            if (folder / CHECKPOINT).exists():
                advice += f", and go on without training again with resume={shlex.quote(str(folder))}"
            raise UserError(f"{what} does not fit in memory; {advice}. {cause}") from None

    def _close(self, name: str, score: Score, scoring_began: float, checkpoint: Checkpoint) -> None:
        now = time.perf_counter()
        self.results.stage(name, score, now - self._stage_began, now - scoring_began, checkpoint.artifact_bytes)
        self._stage_began = time.perf_counter()

    def _shared(
        self, what: str, model: LanguageModel, key: tuple, compute: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """What one arm of a sweep has computed from the same weights and settings, the others read."""
        if not self.sweep:
            return compute()
        weights = checksum(repr(model.architecture), model.state_dict())
        path = self.sweep / SHARED / f"{fingerprint(weights, self.runtime, *key)}.safetensors"
        if ranks.from_first(path.is_file):
            log.info(f"Reusing the {what} of an earlier arm")
            self.results.note(reused=True)  # so its seconds are not those of a run on its own
            return safetensors.torch.load_file(path)
        tensors = compute()
        ranks.from_first(lambda: write_atomically(path, safetensors.torch.save(tensors)))
        return tensors
