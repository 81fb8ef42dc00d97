"""Random scan problems, and the errors of a back end on them against the float64 recurrence."""

import math
from dataclasses import dataclass

import torch

from pgolf.kernels.scan import ScanShape, ScanState, ScanWeights
from pgolf.kernels.scan.reference import recurrent_scan

SECTIONS = ["z", "v", "B", "C", "delta", "a", "tau", "omega"]

# The range of Δ, and a shift of a. Memories last tens of tokens, less than one, or the whole sequence;
# in the last case some decay rates are at their floor.
DECAYS = {"usual": (0.001, 0.1, 0.0), "strong": (0.5, 3.0, 2.0), "weak": (0.001, 0.02, -8.0)}


@dataclass(frozen=True)
class Case:
    shape: ScanShape
    length: int
    decay: str = "usual"
    stateful: bool = True  # a state comes in, and the loss depends on the one that goes out
    batch: int = 2

    def __str__(self):
        s = self.shape
        sizes = f"H{s.heads}-P{s.head_size}-S{s.state_size}-G{s.groups}-R{s.angles}"
        return f"{sizes}-T{self.length}-{self.decay}" + ("" if self.stateful else "-stateless")

    def inputs(self, dtype=torch.float32, device="cpu", seed=0):
        """`projected` in `dtype`; weights and state in float32, or float64 if it is."""
        generator = torch.Generator().manual_seed(seed)
        s, exact = self.shape, torch.promote_types(dtype, torch.float32)

        def normal(*size):
            return torch.randn(size, generator=generator).to(device, exact)

        low, high, shift = DECAYS[self.decay]
        projected = normal(self.batch, self.length, sum(s.sections))
        _, _, _, _, delta, a, _, _ = projected.split(s.sections, -1)
        a += shift
        projected[:, :, 0] = 0  # a gate that is exactly shut still has a gradient
        delta[:, 20:22] = -200  # Δ underflows, so that token 20 is not written at all
        dt_bias = torch.logspace(math.log10(low), math.log10(high), s.heads).expm1().log().to(device, exact)
        sizes = [(s.heads, s.state_size)] * 2 + [(s.state_size,)] * 2 + [(s.heads,)]
        weights = ScanWeights(dt_bias, *(1 + 0.5 * normal(*size) for size in sizes))
        state = ScanState(*(normal(*t.shape) for t in ScanState.zeros(s, projected))) if self.stateful else None
        return projected.to(dtype), weights, state


ODD_CASES = [
    Case(ScanShape(10, 16, 16, 2, 4), 50, batch=1),
    *(Case(ScanShape(2, 16, 16, 1, 4), length) for length in (1, 63)),
    Case(ScanShape(2, 32, 32, 1, 16), 64, "weak", stateful=False),
    Case(ScanShape(2, 16, 64, 2, 16), 65, "strong"),
    Case(ScanShape(3, 48, 24, 1, 6), 33, "weak", batch=1),
    Case(ScanShape(2, 128, 128, 2, 64), 40, batch=1),
]


def outputs(y, state):
    """By name. The angle counts modulo 2π, so it appears as a point on the circle."""
    circle = torch.stack([state.angle.cos(), state.angle.sin()])
    return {"y": y, **state._replace(angle=circle)._asdict()}


def outputs_and_gradients(scan, shape, projected, weights, state):
    """The loss is a fixed random linear function of y and, if a state comes in, of the final state."""
    leaves = {"projected": projected, **weights._asdict(), **(state._asdict() if state else {})}
    leaves = {name: t.detach().requires_grad_() for name, t in leaves.items()}
    projected, *rest = leaves.values()
    results = outputs(*scan(projected, ScanWeights(*rest[:6]), shape, state and ScanState(*rest[6:])))

    generator = torch.Generator().manual_seed(1)
    used = list(results.values()) if state else [results["y"]]
    directions = [torch.randn(t.shape, generator=generator).bfloat16().to(t) for t in used]
    gradients = dict(zip(leaves, torch.autograd.grad(used, list(leaves.values()), directions), strict=True))
    gradients |= zip(SECTIONS, gradients.pop("projected").split(shape.sections, -1), strict=True)
    return {name: t.detach() for name, t in results.items()} | {f"d {name}": g for name, g in gradients.items()}


def in_float64(projected, weights, state):
    return (
        projected.double(),
        ScanWeights(*(w.double() for w in weights)),
        state and ScanState(*(t.double() for t in state)),
    )


def relative_errors(actual, expected):
    """‖actual − expected‖ / ‖expected‖ by name; the plain distance where 0 is expected."""
    scales = {name: t.norm() for name, t in expected.items()}
    if "d dt_bias" in scales:  # a few sums of d delta, which by chance can be far smaller than their terms
        scales["d dt_bias"] = max(scales["d dt_bias"], scales["d delta"])
    return {name: ((actual[name] - t).norm() / (scales[name] or 1)).item() for name, t in expected.items()}


def errors(scan, case, dtype=torch.float32, device="cpu", seed=0):
    inputs = case.inputs(dtype, device, seed)
    expected = outputs_and_gradients(recurrent_scan, case.shape, *in_float64(*inputs))
    return relative_errors(outputs_and_gradients(scan, case.shape, *inputs), expected)


def stepwise(scan, prefill):
    """`scan` on the first tokens at once, and then on one token at a time."""

    def run(projected, weights, shape, state=None):
        ys = []
        for piece in projected.split([prefill] + [1] * (projected.shape[1] - prefill), 1):
            y, state = scan(piece, weights, shape, state)
            ys.append(y)
        return torch.cat(ys, 1), state

    return run


def stepwise_errors(scan, case, prefill, dtype=torch.float32, device="cpu"):
    inputs = case.inputs(dtype, device)
    projected, weights, state = inputs
    exact, exact_weights, exact_state = in_float64(*inputs)
    actual = outputs(*stepwise(scan, prefill)(projected, weights, case.shape, state))
    return relative_errors(actual, outputs(*recurrent_scan(exact, exact_weights, case.shape, exact_state)))


def assert_within(errors, tolerance):
    failures = {name: error for name, error in errors.items() if not error <= tolerance}  # a NaN fails
    assert not failures, f"relative errors above {tolerance}: {failures}"
