"""Quantization on fixed grids, as data: rules, a rounding method, a correction, a coder, and pruning to fit."""

from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.formats.artifact import Artifact, pack
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.coders import Coder
from pgolf.formats.encodings import Encoded, GridEncoding
from pgolf.model.model import EMBEDDING, LanguageModel
from pgolf.quant.budget import fit
from pgolf.quant.calibration import Statistics
from pgolf.quant.gptq import gptq, input_hessians
from pgolf.quant.lqer import Lqer, Pruning
from pgolf.quant.quantizer import Quantizer
from pgolf.rules import CAP
from pgolf.settings import Natural, NonNegative, Positive, Settings
from pgolf.system.progress import progress
from pgolf.system.runtime import Runtime

Bits = Literal[2, 3, 4, 5, 6, 7, 8, 16]
Clip = Literal["quantile", "max", "sdclip"]

_FLOAT_BITS = 16  # in place of a grid: the row is stored as float16
_QUANTILES = 0.999, 0.9995, 0.9999, 0.99999, 1.0
_SMALLEST_HALF = 2.0**-24
_HIGHEST_FLOOR = 2.0  # times the matrix's RMS: a step of that size already rounds two thirds of the weights to 0
_BEST_COMPRESSION = 0.4  # of a grid's bits. Trained weights come to about 0.6, and pruning saves up to 0.1 more


class Grid(NamedTuple):
    """Evenly spaced and symmetric, with a float16 scale for each row."""

    bits: int
    clip: Clip
    sigmas: float  # SDClip's
    scale_floor: bool  # no scale under 1 / limit: small rows then use few codes, which is what compresses

    @property
    def limit(self) -> int:
        """Codes lie in ±limit."""
        return 2 ** (self.bits - 1) - 1

    def scales(self, rows: Tensor) -> Tensor:
        """Float32, already rounded to float16."""
        floor = self._floor(rows)
        candidates = [(clips / self.limit).clamp(min=floor).half().float() for clips in self._clips(rows)]
        return min(candidates, key=lambda s: (nearest(rows.T, s, self.limit) - rows.T).square().sum().item())

    def _clips(self, rows: Tensor) -> list[Tensor]:
        """The candidates for what each row's largest code stands for."""
        if self.clip == "sdclip":
            return [self.sigmas * rows.std(1, correction=min(1, rows.shape[1] - 1))]
        if self.clip == "max":
            return [rows.abs().amax(1)]
        magnitudes = rows.abs().sort(1).values
        return [_quantile(magnitudes, quantile) for quantile in _QUANTILES]

    def _floor(self, rows: Tensor) -> float:
        """It gives way where it would erase a matrix of small weights, as after a short run."""
        if not self.scale_floor:
            return _SMALLEST_HALF
        rms = rows.square().mean().sqrt().item()
        return max(_SMALLEST_HALF, min(1 / self.limit, _HIGHEST_FLOOR * rms))


def nearest(columns: Tensor, scales: Tensor, limits: Tensor | int) -> Tensor:
    """The last axis runs over the matrix's rows."""
    return (columns / scales).round_().clamp_(-limits, limits).mul_(scales)  # type: ignore[arg-type]


def _quantile(ascending: Tensor, quantile: float) -> Tensor:
    below, fraction = divmod(quantile * (ascending.shape[1] - 1), 1)
    above = min(int(below) + 1, ascending.shape[1] - 1)
    return torch.lerp(ascending[:, int(below)], ascending[:, above], fraction)


def round_rows(
    weight: Tensor, grids: dict[Grid, list[int]], hessian: Tensor | None = None, damping: float = 0
) -> Encoded:
    """Each grid serves its rows: by GPTQ if there is a `hessian`, and otherwise to nearest."""
    scales, limits, side = weight.new_ones(len(weight)), weight.new_zeros(len(weight)), {}
    floats = [row for grid, rows in grids.items() if grid.bits == _FLOAT_BITS for row in rows]
    if floats:  # their limit stays 0, and so do their codes
        side = {"float_rows": np.array(floats, np.int32), "float_values": weight[floats].half().cpu().numpy()}
    for grid, rows in grids.items():
        if grid.bits != _FLOAT_BITS:
            scales[rows], limits[rows] = grid.scales(weight[rows]), grid.limit
    to_grid = partial(nearest, scales=scales, limits=limits)
    if hessian is None:
        rounded, fallback = to_grid(weight.T).T, None
    else:
        rounded, fallback = gptq(weight, hessian.to(weight.device), to_grid, damping)
    codes = (rounded / scales[:, None]).round().to(torch.int16).contiguous().cpu().numpy()
    return Encoded(GridEncoding(), codes, side | {"scale": scales.half().cpu().numpy()}, fallback)


@dataclass(frozen=True)
class Rule(Settings):
    """Changes the grid of some rows. What it leaves as None stays as the recipe and earlier rules have it."""

    tensors: str  # a glob over the names of matrices
    rows: str | list[Natural] | None = None  # a range that the matrix names, or [start, stop]
    bits: Bits | None = None
    clip: Clip | None = None
    sigmas: Positive | None = None
    scale_floor: bool | None = None
    optional: bool = False  # whether a model may have nothing that it applies to

    def check(self) -> None:
        if isinstance(self.rows, list):
            require(len(self.rows) == 2 and self.rows[0] < self.rows[1], "rows must be [start, stop], in that order")

    def select(self, name: str, matrix: nn.Module) -> range:
        if not fnmatchcase(name, self.tensors):
            return range(0)
        if isinstance(self.rows, str):
            return getattr(matrix, "named_rows", {}).get(self.rows, range(0))
        count = len(matrix.get_parameter("weight"))
        start, stop = self.rows if self.rows else (0, count)
        require(stop <= count, f"a rule names rows {self.rows}, but {name} has {count}")
        return range(start, stop)

    def apply(self, grid: Grid) -> Grid:
        return grid._replace(**{key: value for key in Grid._fields if (value := getattr(self, key)) is not None})


@dataclass(frozen=True)
class Recipe(Quantizer):
    bits: Bits
    clip: Clip
    sigmas: Positive
    scale_floor: Literal["auto"] | bool
    rules: dict[str, dict]  # each the fields of a Rule; later ones win
    rounding: Literal["nearest", "gptq"]
    damping: NonNegative
    embedding_hessian: bool  # without it the embedding is rounded to nearest, as any table is that is only looked up
    lqer: Lqer | None
    coder: Coder

    def check(self) -> None:
        require(
            (self.rounding == "gptq") == (self.calibration is not None),
            "rounding=gptq needs a calibration, as in quant=gptq_train, and rounding=nearest needs calibration=null",
        )
        self._rules()

    def check_model(self, model: LanguageModel) -> None:
        matrices = model.matrices()
        for label, rule in self._rules().items():
            selected = [rule.select(name, matrix) for name, matrix in matrices.items()]
            require(any(selected) or rule.optional, f"quant.rules.{label} selects nothing among {', '.join(matrices)}")

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if "sdclip" not in (self.clip, *(rule.clip for rule in self._rules().values())):
            idle["*.sigmas"] = "quant.clip is not sdclip"
        if self.rounding == "nearest":
            idle |= dict.fromkeys([".damping", ".embedding_hessian"], "quant.rounding is nearest")
        return idle

    def fewest_bits(self) -> float:
        coarsest = min([self.bits, *(rule.bits for rule in self._rules().values() if rule.bits)])
        return max(super().fewest_bits(), _BEST_COMPRESSION * coarsest)

    def measure(self, model: LanguageModel, text: Tensor, runtime: Runtime, seed: int) -> Statistics:
        return input_hessians(model, text, runtime)

    def pack(self, checkpoint: Checkpoint, statistics: Statistics, runtime: Runtime) -> Artifact:
        if self.scale_floor == "auto" and (finer := self._without_floor(checkpoint, statistics, runtime)):
            return finer
        encoded = self.encode(checkpoint.model, statistics, runtime)
        whole = pack(checkpoint, encoded, self.coder)
        if self.max_bytes is None or len(whole) <= self.max_bytes:
            return whole
        pruning = Pruning(encoded)

        def attempt(count: float) -> Artifact:
            return pack(checkpoint, pruning.first(round(count)), self.coder)

        bytes_a_code = 0.15  # merging ±1 into 0 saves a little over a bit
        return fit(attempt, self.max_bytes, 0, len(pruning), (len(whole) - self.max_bytes) / bytes_a_code, bytes_a_code)

    def encode(self, model: LanguageModel, statistics: Statistics, runtime: Runtime) -> dict[str, Encoded]:
        matrices, encoded = model.matrices(), {}
        weights = {name: matrix.weight.detach().to(runtime.torch_device) for name, matrix in matrices.items()}
        base = Grid(self.bits, self.clip, self.sigmas, bool(self.scale_floor))
        with progress("Rounding") as advance:
            for name, matrix in matrices.items():
                fed_back = self.rounding == "gptq" and (name != EMBEDDING or self.embedding_hessian)
                grids, hessian = self._grids(base, name, matrix), statistics.get(name) if fed_back else None
                rounded = round_rows(weights[name], grids, hessian, self.damping)
                encoded[name] = replace(rounded, cause=self._cause(name, matrix, grids, hessian))
                advance(len(encoded) / len(matrices))
        return self.lqer.correct(weights, encoded) if self.lqer else encoded

    def _without_floor(self, checkpoint: Checkpoint, statistics: Statistics, runtime: Runtime) -> Artifact | None:
        """The floor costs score, and is there to make codes compress. A model that fits as it is does without."""
        budget, weights = self.max_bytes or CAP, checkpoint.model.count_parameters()
        if self.bits * weights > 8 * budget:
            return None
        artifact = replace(self, scale_floor=False, max_bytes=None).pack(checkpoint, statistics, runtime)
        return artifact if len(artifact) <= budget else None

    def _cause(self, name: str, matrix: nn.Module, grids: dict[Grid, list[int]], hessian: Tensor | None) -> str:
        """The settings behind the grid that serves most rows, by the keys that set them."""
        if hessian is not None and hessian.diagonal().median() == 0:
            return "quant.calibration, in which most of its inputs were always 0"
        grid, rows = max(grids.items(), key=lambda item: len(item[1]))
        rules = {label: rule for label, rule in self._rules().items() if rows[0] in rule.select(name, matrix)}
        settings = []
        for key in ("sigmas" if grid.clip == "sdclip" else "clip", "bits"):
            owners = ["quant", *(f"quant.rules.{label}" for label in rules if getattr(rules[label], key) is not None)]
            settings.append(f"{owners[-1]}.{key}={getattr(grid, key)}")
        return " with ".join(settings)

    def _grids(self, base: Grid, name: str, matrix: nn.Module) -> dict[Grid, list[int]]:
        """The rows that each grid serves."""
        by_row = [base] * len(matrix.get_parameter("weight"))
        for rule in self._rules().values():
            for row in rule.select(name, matrix):
                by_row[row] = rule.apply(by_row[row])
        return {grid: [row for row, own in enumerate(by_row) if own == grid] for grid in dict.fromkeys(by_row)}

    def _rules(self) -> dict[str, Rule]:
        known = [field.name for field in fields(Rule)]
        for label, rule in self.rules.items():
            require("tensors" in rule, f"rules.{label} needs tensors, a glob over the names of matrices")
            require(set(rule) <= set(known), f"rules.{label} has {', '.join(rule)}; a rule may have {', '.join(known)}")
        return {label: Rule(**rule) for label, rule in self.rules.items()}
