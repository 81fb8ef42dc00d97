"""Every back end on a GPU, against the float64 recurrence."""

import importlib.util
import sys

import pytest
import torch
from scan_cases import Case, assert_within, errors, outputs, outputs_and_gradients, relative_errors, stepwise_errors

from pgolf.kernels.scan import ScanShape, load_scan

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
HYBRID7 = ScanShape(heads=16, head_size=64, state_size=64, groups=1, angles=16)
TEN_HEADS = ScanShape(heads=10, head_size=16, state_size=16, groups=2, angles=4)
PADDED = ScanShape(heads=3, head_size=48, state_size=48, groups=1, angles=12)
LARGEST = ScanShape(heads=4, head_size=128, state_size=128, groups=2, angles=64)


def back_end(name, shape):
    if name == "mamba_ssm" and name not in sys.modules and not importlib.util.find_spec(name):
        pytest.skip("mamba-ssm is not installed")
    return load_scan(name, shape, CUDA)[1]


def assert_within_bf16(errors, case, name="triton"):
    """Tensors come within a few bf16 roundings of 2⁻⁹. Two kinds of gradient are small differences of large terms."""
    angular = {key: errors.pop(key) for key in ("d omega", "d delta", "d dt_bias")}
    if name == "mamba_ssm" and case.stateful:  # it sums this over time from bf16 terms, as it does for ω
        angular["d angle"] = errors.pop("d angle")
    assert_within({"d skip": errors.pop("d skip")}, 0.05)  # one sum over every token for each head
    assert_within(errors, 0.015)
    assert_within(angular, 0.3 if case.decay == "strong" else 0.05)  # angles hardly matter if nothing is remembered


def test_auto_is_triton():
    assert load_scan("auto", HYBRID7, CUDA)[0] == "triton"


@pytest.mark.parametrize("name", ["triton", "mamba_ssm", "chunked"])
@pytest.mark.parametrize(
    "cases",  # grouped by what they compile
    [
        [Case(HYBRID7, 300, decay) for decay in ("usual", "strong", "weak")],
        [Case(HYBRID7, length, stateful=False) for length in (63, 64, 65)],
        [Case(TEN_HEADS, length) for length in (1, 50)],
        [Case(LARGEST, 150)],
    ],
    ids=["decays", "lengths", "ten_heads", "largest"],
)
def test_bf16(name, cases):
    for case in cases:
        assert_within_bf16(errors(back_end(name, case.shape), case, torch.bfloat16, CUDA), case, name)


@pytest.mark.parametrize(
    "shape", [PADDED, ScanShape(2, 32, 32, 1, 16), ScanShape(2, 16, 128, 1, 32), ScanShape(32, 64, 16, 1, 8)], ids=str
)
def test_triton_at_other_shapes(shape):
    case = Case(shape, 130)
    assert_within_bf16(errors(back_end("triton", shape), case, torch.bfloat16, CUDA), case)


@pytest.mark.parametrize("name", ["triton", "chunked"])
@pytest.mark.parametrize("case", [Case(HYBRID7, 130, "strong"), Case(PADDED, 65, "weak"), Case(TEN_HEADS, 50)], ids=str)
def test_float32(name, case):
    assert_within(errors(back_end(name, case.shape), case, torch.float32, CUDA), 1e-4)


@pytest.mark.parametrize("name", ["triton", "mamba_ssm", "chunked"])
def test_prefill_then_single_steps(name):
    assert_within(stepwise_errors(back_end(name, HYBRID7), Case(HYBRID7, 70), 65, torch.bfloat16, CUDA), 0.015)


@pytest.mark.parametrize("name", ["triton", "mamba_ssm"])
@pytest.mark.parametrize("stateful", [False, True])
def test_compiled_training_then_eager_use_at_another_shape(name, stateful):
    scan, case = back_end(name, HYBRID7), Case(HYBRID7, 128, stateful=stateful)
    compiled = torch.compile(scan, fullgraph=True)
    assert_within_bf16(errors(compiled, case, torch.bfloat16, CUDA), case)
    case = Case(HYBRID7, 80, stateful=False, batch=3)
    assert_within_bf16(errors(scan, case, torch.bfloat16, CUDA), case)


def test_triton_repeats_exactly_on_a_full_device():
    """A race would show as a difference between runs, or between a sequence alone and in a crowd."""
    scan = back_end("triton", HYBRID7)
    projected, weights, _ = Case(HYBRID7, 512, stateful=False, batch=40).inputs(torch.bfloat16, CUDA)
    first, second = (outputs_and_gradients(scan, HYBRID7, projected, weights, None) for _ in range(2))
    assert_within(relative_errors(first, second), 0)
    assert torch.equal(scan(projected[-1:].requires_grad_(), weights, HYBRID7)[0], first["y"][-1:])


def test_a_single_step_replays_in_a_cuda_graph():
    scan, graph = back_end("triton", HYBRID7), torch.cuda.CUDAGraph()
    token, weights, state = Case(HYBRID7, 1).inputs(torch.bfloat16, CUDA)
    scan(token, weights, HYBRID7, state)  # compiles
    with torch.cuda.graph(graph):
        replayed = scan(token, weights, HYBRID7, state)
    token.normal_()
    graph.replay()
    assert_within(relative_errors(outputs(*replayed), outputs(*scan(token, weights, HYBRID7, state))), 0)
