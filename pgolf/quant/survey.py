"""Which matrices someone else's model has, and their curvature."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pgolf.errors import require
from pgolf.formats.state_dict import Slice, covered
from pgolf.model.sampling import draw
from pgolf.quant.calibration import Statistics, require_finite
from pgolf.quant.foreign import ForeignModel
from pgolf.quant.moments import ROUGH_EVERY, Moments, Use, label_quantiles
from pgolf.quant.tracing import Visit
from pgolf.system.progress import progress

_FEWEST_WEIGHTS = 256  # a smaller matrix's steps and tables would take more room than they save
_MOST_DENSE_ROWS = 16_384  # beyond it, G is a diagonal


class Survey:
    """The model must be borrowed. No other rank takes part, even where the caller has some."""

    def __init__(self, model: ForeignModel, text: Tensor, seed: int) -> None:
        self.model, self.text, self.batch = model, text, model.rows_at_once(text)
        self.quantiles = label_quantiles(text, np.arange(len(text)), seed)
        self.heads: set[Slice] = set()
        multiplied: dict[Slice, None] = {}  # ordered sets
        looked_up: dict[Slice, None] = {}
        for visit, _, g, _, residuals in self._visits(ROUGH_EVERY):
            if visit.is_lookup:
                looked_up[visit.matrix] = None
                continue
            if visit.matrix not in multiplied and _gives_logits(g, residuals):
                self.heads.add(visit.matrix)
            multiplied[visit.matrix] = None
        self.names = _named(self._disjoint([*looked_up, *multiplied]))
        require(self.names, "no parameter of the module reaches a matrix product or a lookup on the way to the logits")
        self.uses = {}
        for matrix, name in self.names.items():
            diagonal = matrix in looked_up or matrix in self.heads or matrix.shape[0] > _MOST_DENSE_ROWS
            self.uses[name] = Use(*matrix.shape, matrix in multiplied, matrix in looked_up, diagonal)

    def curvatures(self) -> Statistics:
        return self._round(1, self._round(ROUGH_EVERY, {}))

    def _round(self, every: int, before: Statistics) -> Statistics:
        moments = Moments(self.uses, before, self.model.device)
        for visit, x, g, probs, residuals in self._visits(every):
            if visit.matrix not in self.names:
                continue
            name = self.names[visit.matrix]
            use = self.uses[name]
            if visit.is_lookup and use.looked_up:
                moments.add_lookup(name, x, g)
            elif visit.is_lookup or not use.multiplied:
                continue
            elif not use.diagonal:
                moments.add_product(name, x, g)
            elif visit.matrix in self.heads and len(g) == len(probs):
                moments.add_squares(name, x, _expected_squares(g, probs, residuals))
            else:
                moments.add_squares(name, x, g.square())
        require_finite(moments.sums)
        return moments.factors()

    def _visits(self, every: int) -> Iterator[tuple[Visit, Tensor, Tensor, Tensor, Tensor]]:
        """Each with its inputs and gradients, the model's probabilities, and the loss's gradient at the logits."""
        batches = list(
            zip(self.text[::every].split(self.batch), self.quantiles[::every].split(self.batch), strict=True)
        )
        with progress("Calibrating") as advance:
            for done, (tokens, quantiles) in enumerate(batches, 1):
                logits, visits = self.model.trace(tokens.contiguous())
                probs = logits.softmax(-1)
                labels = draw(logits, quantiles.flatten()).clamp(max=probs.shape[1] - 1)[:, None]
                residuals = probs.scatter(1, labels, probs.gather(1, labels) - 1)
                edges = [visit.edge for visit in visits if visit.edge]
                gradients = torch.autograd.grad(logits, edges, residuals, allow_unused=True) if edges else ()
                for visit, gradient in zip(visits, gradients, strict=True):
                    if gradient is not None:
                        yield visit, *visit.vectors(gradient), probs, residuals
                advance(done / len(batches))

    def _disjoint(self, matrices: list[Slice]) -> list[Slice]:
        """Where uses cut a tensor in ways that overlap, the larger matrix stands for those weights."""
        taken = {name: covered(tensor.numel(), []) for name, tensor in self.model.state.items()}
        kept = []
        for matrix in sorted(matrices, key=lambda matrix: -math.prod(matrix.shape)):
            worthwhile = math.prod(matrix.shape) >= _FEWEST_WEIGHTS and min(matrix.shape) > 1
            if worthwhile and 0 not in matrix.strides and not matrix.of(taken[matrix.tensor]).any():
                matrix.of(taken[matrix.tensor]).fill_(True)
                kept.append(matrix)
        return [matrix for matrix in dict.fromkeys(matrices) if matrix in kept]


def _named(matrices: list[Slice]) -> dict[Slice, str]:
    return {matrix: f"{matrix.tensor} at {matrix.offset}" if matrix.offset else matrix.tensor for matrix in matrices}


def _gives_logits(g: Tensor, residuals: Tensor) -> bool:
    """A head's outputs become logits one by one, through a cap or a scale, so their gradients have the same signs."""
    tokens, vocabulary = residuals.shape
    if len(g) != tokens or g.shape[1] < vocabulary:
        return False
    agreement = g[:, :vocabulary].sign() * residuals.sign()
    return bool(agreement.sum() > 0.98 * agreement.abs().sum())


def _expected_squares(g: Tensor, probs: Tensor, residuals: Tensor) -> Tensor:
    """A head's squared gradient, averaged over all labels. A sampled one would miss most rare tokens altogether."""
    vocabulary = probs.shape[1]
    slopes = (g[:, :vocabulary] / residuals).nan_to_num_(0, 0, 0)  # of each logit against the head's output
    return F.pad(slopes.square_().mul_(probs).mul_(1 - probs), (0, g.shape[1] - vocabulary))
