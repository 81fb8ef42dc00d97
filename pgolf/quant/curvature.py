"""How the loss bends around each matrix: its Fisher information, as a Kronecker product G ⊗ H.

An error E in a matrix costs about tr(G E H Eᵀ) / 2 nats. With x a token's input to the matrix, and g the gradient at
its output under labels drawn from the model itself, the factors that predict that cost best satisfy

    H ∝ Σ (gᵀG⁻¹g) xxᵀ        G ∝ Σ (xᵀH⁻¹x) ggᵀ

so a token counts on one side by how much it stands out on the other. Two rounds of this come close enough.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from pgolf.model.language_model import EMBEDDING, LanguageModel
from pgolf.model.sampling import draw
from pgolf.quant.calibration import Statistics, in_batches, pooled
from pgolf.system import ranks
from pgolf.system.runtime import Runtime


def curvatures(model: LanguageModel, text: Tensor, runtime: Runtime, seed: int) -> Statistics:
    """G as `name/outputs` and H as `name/inputs`, for each matrix. The embedding's G is only a diagonal."""
    model = model.for_runtime(runtime, observable=True)
    counts = torch.zeros(ranks.world_size(), dtype=torch.int64)
    counts[ranks.rank()] = len(text)
    numbers = int(ranks.all_reduce(counts)[: ranks.rank()].sum()) + np.arange(len(text))  # of our sequences, among all
    draws = [np.random.default_rng([seed, 1, int(number)]).random(text.shape[1], np.float32) for number in numbers]
    quantiles = torch.from_numpy(np.array(draws, np.float32)).view(text.shape).to(text.device)
    quarter = torch.from_numpy(numbers % 4 == 0).to(text.device)
    rough = _Round(model, {}).read(text[quarter], quantiles[quarter], runtime)
    return _Round(model, rough).read(text, quantiles, runtime)


def damped(moment: Tensor, of_own: float, of_median: float) -> Tensor:
    """Entries differ by orders of magnitude, so the usual share of the mean diagonal would swamp most of them."""
    moment = moment.double()
    diagonal = moment if moment.ndim == 1 else moment.diagonal()
    added = of_own * diagonal + of_median * diagonal.median() + 1e-9 * diagonal.mean() + 1e-30
    return moment + (added if moment.ndim == 1 else added.diag())


class _Round:
    def __init__(self, model: LanguageModel, before: Statistics) -> None:
        self.model = model
        self.whiteners = {key: _whitener(moment) for key, moment in before.items()}
        self.sums: Statistics = {}
        zeros = partial(torch.zeros, device=model.embed.weight.device)
        for name, matrix in model.matrices().items():
            rows, columns = matrix.weight.shape
            self.sums[f"{name}/inputs"] = zeros(columns, columns)
            self.sums[f"{name}/outputs"] = zeros([rows] if name == EMBEDDING else [rows, rows])
            self.sums[f"{name}/total"] = zeros(())
        tokens, width = model.embed.weight.shape
        self.sums |= {f"{EMBEDDING}/lookup_inputs": zeros(width, width), f"{EMBEDDING}/lookup_outputs": zeros(tokens)}

    def read(self, text: Tensor, quantiles: Tensor, runtime: Runtime) -> Statistics:
        in_batches(text, runtime, lambda rows: self._observe(text[rows], quantiles[rows]))
        sums = pooled(self.sums)
        for name in self.model.matrices():
            sums[f"{name}/inputs"] /= sums.pop(f"{name}/total").clamp(min=1e-30)
        _merge_lookup(sums)
        return sums

    def _observe(self, tokens: Tensor, quantiles: Tensor) -> None:
        model, visits = self.model, []

        def remember(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            visits.append((name, inputs, output))

        hooks = [matrix.register_forward_hook(partial(remember, name)) for name, matrix in model.matrices().items()]
        with torch.enable_grad():
            hidden = model(tokens)[0]
            logits = model.logits(hidden.detach()).detach()
            loss = model.nats(hidden, draw(logits, quantiles)).sum()
        for hook in hooks:
            hook.remove()
        gradients = torch.autograd.grad(loss, [output for *_, output in visits])
        with torch.no_grad():
            self._add_head(hidden.flatten(0, 1).float(), logits.flatten(0, 1))
            for (name, (x, *scale), _), gradient in zip(visits, gradients, strict=True):
                g = gradient.flatten(0, 1).float()
                if name == EMBEDDING:
                    self._add_lookup(x.flatten(), g)
                else:  # a scale that was folded into the weight stands between it and the output
                    self._add(name, x.flatten(0, 1).float(), g * scale[0] if scale else g)

    def _add(self, name: str, x: Tensor, g: Tensor) -> None:
        x_size, g_size = self._size(f"{name}/inputs", x), self._size(f"{name}/outputs", g)
        self.sums[f"{name}/inputs"].addmm_(x.T * g_size, x)
        self.sums[f"{name}/outputs"].addmm_(g.T * x_size, g)
        self.sums[f"{name}/total"] += x_size @ g_size

    def _add_head(self, x: Tensor, logits: Tensor) -> None:
        """The expected squared gradient is known here. A sampled one would miss most rare tokens altogether."""
        probs = logits.softmax(-1)
        squares = probs * (1 - probs) * (1 - (logits / self.model.architecture.softcap) ** 2) ** 2
        whitener = self.whiteners.get(f"{EMBEDDING}/outputs")
        x_size = self._size(f"{EMBEDDING}/inputs", x)
        g_size = squares.mean(1) if whitener is None else squares @ whitener**2 / len(whitener)
        self.sums[f"{EMBEDDING}/inputs"].addmm_(x.T * g_size, x)
        self.sums[f"{EMBEDDING}/outputs"] += x_size @ squares
        self.sums[f"{EMBEDDING}/total"] += x_size @ g_size

    def _add_lookup(self, tokens: Tensor, g: Tensor) -> None:
        """A lookup is a product the other way round: the gradient runs along a row, and the token picks the row."""
        self.sums[f"{EMBEDDING}/lookup_inputs"].addmm_(g.T, g)
        self.sums[f"{EMBEDDING}/lookup_outputs"].index_add_(0, tokens, self._size(f"{EMBEDDING}/inputs", g))

    def _size(self, key: str, vectors: Tensor) -> Tensor:
        return (vectors @ self.whiteners[key].T if self.whiteners else vectors).square().mean(1)


def _whitener(moment: Tensor) -> Tensor:
    """Scaled to leave the mean size as it was, which keeps every sum well inside float32."""
    moment = damped(moment, 0.01, 0.01)
    if moment.ndim == 1:
        return (moment / moment.mean()).rsqrt().float()
    lower = torch.linalg.cholesky(moment / moment.diagonal().mean())
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)).to(lower), upper=False).float()


def _merge_lookup(sums: Statistics) -> None:
    """The embedding is both head and lookup. Its rows share the sum of their Hessians, each by its weight in it."""
    head_rows, head = sums[f"{EMBEDDING}/outputs"], sums[f"{EMBEDDING}/inputs"]
    lookup_rows, lookup = sums.pop(f"{EMBEDDING}/lookup_outputs"), sums.pop(f"{EMBEDDING}/lookup_inputs")
    both = head_rows.sum() * head + lookup
    inverse = torch.linalg.inv(damped(both, 1e-4, 0))
    lookup_shares = lookup_rows / lookup_rows.sum().clamp(min=1e-30)
    weights = head_rows * (inverse * head).sum() + lookup_shares * (inverse * lookup).sum()
    sums[f"{EMBEDDING}/outputs"], sums[f"{EMBEDDING}/inputs"] = (weights / len(both)).float(), both
