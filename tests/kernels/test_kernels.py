"""The kernels other than the scan against their references: on a GPU, or in Triton's interpreter."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from accuracy import errors
from offline_triton import DEVICE, INTERPRETING, RUNS_KERNELS, gpu_only

from pgolf.kernels.attention import segment_attention
from pgolf.kernels.attention.fused import fused_segment_attention
from pgolf.kernels.loss import plain_loss
from pgolf.kernels.loss.fused import fused_loss, fused_training_loss
from pgolf.kernels.mlp import fp8, plain_mlp, plain_residual_mlp
from pgolf.kernels.mlp.fp8 import FP8, fp8_mlp, fp8_residual_mlp
from pgolf.kernels.mlp.fused import fused_mlp, fused_residual_mlp
from pgolf.kernels.muon import nesterov, orthogonalise
from pgolf.kernels.muon.fused import fused_nesterov, fused_orthogonalise
from pgolf.kernels.residual import Skip, enter_layer
from pgolf.kernels.residual.fused import fused_enter_layer
from pgolf.kernels.rmsprop import rmsprop
from pgolf.kernels.rmsprop.fused import fused_rmsprop
from pgolf.kernels.trellis import best_path
from pgolf.kernels.trellis.fused import fused_best_path
from pgolf.model.segments import positions_in_documents

pytestmark = RUNS_KERNELS
HALF = torch.float16 if INTERPRETING else torch.bfloat16  # the interpreter's bfloat16 matmuls are wrong
WIDE_RANGE = torch.float32 if INTERPRETING else torch.bfloat16  # for exponentials, which overflow float16


@pytest.mark.parametrize(("vocabulary", "temperature"), [(301, 0.9), *gpu_only((8192, 1.0))])
def test_fused_loss_matches_the_plain_one(vocabulary, temperature):
    tensors = torch.randn(19, 32), 3 * torch.randn(vocabulary, 32)
    settings = torch.randint(vocabulary, [19], device=DEVICE), 30, temperature
    assert errors(fused_loss, plain_loss, tensors, torch.float32, *settings).max() < 1e-4
    ours, plain = (errors(loss, plain_loss, tensors, HALF, *settings) for loss in (fused_loss, plain_loss))
    assert (ours < plain + torch.finfo(HALF).eps / 2).all()  # it rounds once more, when it weights each token


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "softcap", "temperature"),
    [(19, 256, 30, 1.0), (131, 336, 30, 0.7), (5, 301, 15, 1.0), (9, 64, 100, 1.0)],  # the last two cannot be tiled
)
def test_the_training_loss_matches_the_plain_one(tokens, vocabulary, softcap, temperature):
    tensors = torch.randn(tokens, 80), 3 * torch.randn(vocabulary, 80)
    settings = torch.randint(vocabulary, [tokens], device=DEVICE), softcap, temperature
    ours, plain = (
        errors(loss, plain_loss, tensors, WIDE_RANGE, *settings) for loss in (fused_training_loss, plain_loss)
    )
    assert (ours < plain + max(1e-4, torch.finfo(WIDE_RANGE).eps / 2)).all()


@pytest.mark.parametrize("loss", [fused_loss, fused_training_loss])
def test_fused_loss_lets_a_nan_through(loss):
    hidden, head = torch.randn(50, 16, device=DEVICE, dtype=WIDE_RANGE).split([2, 48])
    hidden[1, 3] = torch.nan
    nats = loss(hidden, head, torch.tensor([1, 2], device=DEVICE), 30, 1)
    assert nats.isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "slope"), [(1, 32, 96, 0.5), (300, 80, 272, 0.3), (129, 128, 512, 0)]
)
def test_fused_mlp_is_as_accurate_as_the_plain_one(rows, width, hidden, slope):
    x = 16 * torch.randn(2, rows, width)  # large, or the squares would be subnormal in float16
    tensors = x, torch.randn(hidden, width) / width**0.5, torch.randn(width, hidden) / hidden**0.5
    ours, plain = (errors(mlp, plain_mlp, tensors, HALF, slope) for mlp in (fused_mlp, plain_mlp))
    assert (ours < 1.5 * plain).all()


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "gain", "in_tensor"), [(1, 32, 96, 16.0, False), (150, 336, 272, 9.5, True)]
)
def test_fused_residual_mlp_is_as_accurate_as_the_plain_one(rows, width, hidden, gain, in_tensor):
    x, y = 30 * torch.randn(2, 2, rows, width) * (0.2 + torch.rand(rows, 1))
    tensors = x, y, torch.randn(hidden, width) / width**0.5, torch.randn(width, hidden) / hidden**0.5
    gain = torch.tensor(gain, device=DEVICE) if in_tensor else gain
    ours, plain = (
        errors(mlp, plain_residual_mlp, tensors, HALF, gain, 0.5) for mlp in (fused_residual_mlp, plain_residual_mlp)
    )
    assert (ours < 1.5 * plain).all()


@pytest.fixture
def fp8_rounding(monkeypatch):
    """The interpreter's own loses the carry when it rounds up to a power of two, and misreads zero's neighbours."""

    def convert(values, source, target, rounding):
        values = torch.from_numpy(np.array(values))
        if source.is_fp8():
            return values.view(FP8).to(torch.float16 if target.is_fp16() else torch.float32).numpy()
        return values.to(FP8).view(torch.uint8).numpy()

    if INTERPRETING:
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "slope"), [(3, 32, 96, 0), (75, 144, 272, 0.3), *gpu_only((5000, 512, 2048, 0.5))]
)
def test_fp8_mlp_has_only_fp8s_rounding_errors_at_any_scale(fp8_rounding, rows, width, hidden, slope):
    """A rounding is 2.7% of a value, and a gradient passes about eight. The largest case is compiled, as in training.

    Tokens differ a hundredfold in scale, and so do hidden channels.
    """
    x, y = 1e-3 * torch.randn(2, 2, rows, width) * 100 ** torch.rand(rows, 1)
    channels = 100 ** torch.rand(hidden)
    weights = torch.randn(hidden, width) * channels[:, None], 1e-5 * torch.randn(width, hidden) / channels**2
    alone, in_stream = (mlp if rows < 1000 else torch.compile(mlp) for mlp in (fp8_mlp, fp8_residual_mlp))
    assert errors(alone, plain_mlp, (x, *weights), WIDE_RANGE, slope).max() < 0.12
    assert errors(in_stream, plain_residual_mlp, (x, y, *weights), WIDE_RANGE, 0.3, slope).max() < 0.12


@pytest.mark.parametrize(("tokens", "part"), [(300, 128), *gpu_only((20_000, fp8._PART_TOKENS))])
def test_the_parts_of_an_fp8_weight_gradient_add_up_to_the_whole(fp8_rounding, monkeypatch, tokens, part):
    monkeypatch.setattr(fp8, "_PART_TOKENS", part)
    hidden, x = (torch.randn(tokens, columns, device=DEVICE).to(FP8) for columns in (272, 48))
    parts = fp8._weight_gradient(hidden, x, torch.ones(tokens, device=DEVICE), torch.float32)
    exact = hidden.double().T @ x.double()
    assert len(parts) == 3
    assert (parts.sum(0) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("tma", "queries", "keys", "size", "span", "document"),
    [
        (False, 1, 5, 16, 9, 50),
        (True, 48, 141, 64, 100, 50),
        *gpu_only(
            (True, 1, 5, 16, 9, 50),
            (False, 150, 150, 32, 70, 50),
            (True, 500, 500, 64, 420, 1000),
            (False, 200, 331, 128, 300, 1000),
        ),
    ],
)
def test_fused_segment_attention_is_as_accurate_as_the_plain_one(monkeypatch, tma, queries, keys, size, span, document):
    monkeypatch.setattr("pgolf.kernels.attention.fused._has_tma", lambda device: tma)
    tensors = [torch.randn(2, *shape, size) for shape in [(4, queries), (2, keys), (2, keys)]]
    reach = positions_in_documents(torch.rand(2, queries, device=DEVICE) < 1 / document, keys - queries) % span
    assert errors(fused_segment_attention, segment_attention, tensors, HALF, reach, span).max() < torch.finfo(HALF).eps


@pytest.mark.parametrize("span", [191, 193, *gpu_only(192, 257)])
def test_fused_segment_attention_in_a_span_that_slides_over_the_edges_of_tiles(span):
    """Some tiles need no mask, and at 191 some need it for one key alone."""
    tensors = [torch.randn(1, heads, 400, 16) for heads in (2, 1, 1)]
    reach = torch.arange(400, device=DEVICE).clamp(max=span - 1)[None]
    assert errors(fused_segment_attention, segment_attention, tensors, HALF, reach, span).max() < torch.finfo(HALF).eps


def test_fused_segment_attention_after_frozen_keys():
    earlier = torch.randn(2, 2, 2, 93, 64).to(DEVICE, HALF)

    def appending(attention):
        def attend(query, *fresh):
            joined = [torch.cat([old.to(new), new], 2) for old, new in zip(earlier, fresh, strict=True)]
            return attention(query, *joined, torch.full([2, 70], 99, device=DEVICE), 100, frozen=93)

        return attend

    tensors = [torch.randn(2, heads, 70, 64) for heads in (4, 2, 2)]
    assert (
        errors(appending(fused_segment_attention), appending(segment_attention), tensors, HALF).max()
        < torch.finfo(HALF).eps
    )


def two_entries(enter, skip, mixer_only):
    """The second gets the embedding from the first, as layers do, and a skip could read the first's input."""

    def run(x, encoded, embedded, vectors):
        mix, weight, gate = vectors.to(torch.promote_types(vectors.dtype, torch.float32)).split([2, 1, 1])
        skips = {"none": None, "plain": Skip(encoded, weight[0], None), "gated": Skip(encoded, weight[0], gate[0])}
        x, first, earlier, embedded = enter(x + encoded, skips[skip], embedded, mix, 0.6, mixer_only)
        x, second, *_ = enter(x, None, embedded, mix.flip(0), 1.0, mixer_only)
        return torch.stack([x, first, second, earlier])

    return run


@pytest.mark.parametrize(
    ("rows", "width", "skip", "mixer_only"),
    [(1, 32, "none", False), (37, 80, "plain", False), (9, 640, "gated", True), *gpu_only((19, 512, "gated", False))],
)
def test_fused_layer_entry_matches_the_plain_one(rows, width, skip, mixer_only):
    tensors = *torch.randn(3, 2, rows, width), torch.randn(4, width)
    fused, plain = (two_entries(enter, skip, mixer_only) for enter in (fused_enter_layer, enter_layer))
    assert errors(fused, plain, tensors, torch.float32).max() < 1e-5
    assert errors(fused, plain, tensors, HALF).max() < 2 * torch.finfo(HALF).eps


def test_fused_layer_entry_leaves_a_frozen_embedding_without_a_gradient():
    x, embedded = torch.randn(2, 1, 5, 32, device=DEVICE)
    mix, gradients = torch.randn(2, 32, device=DEVICE), []
    for enter in (fused_enter_layer, enter_layer):
        stream, normalised, _, handed_on = enter(x.requires_grad_(), None, embedded, mix, 0.5, False)
        assert not handed_on.requires_grad
        gradients.append(torch.autograd.grad((stream * normalised).sum(), x))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("shape", "equalise_rows"), [((3, 40, 24), True), ((2, 7, 130), False)])
def test_fused_muon_matches_the_plain_one(shape, equalise_rows):
    def results(momentum, iteration):
        gradient, velocity = start.clone()
        update = momentum(gradient, velocity, torch.tensor(0.9, device=DEVICE), equalise_rows, torch.float32)
        return velocity, update, iteration(update, [[3.4445, -4.775, 2.0315]] * 5)

    start = torch.randn(2, *shape, device=DEVICE)
    ours, plain = results(fused_nesterov, fused_orthogonalise), results(nesterov, orthogonalise)
    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=0)


@pytest.mark.parametrize("update", [rmsprop, fused_rmsprop])
def test_rmsprop_is_adamw_without_momentum(update):
    weights = torch.randn(3, 1001, device=DEVICE)
    squares, cast, expected = torch.zeros_like(weights), weights.to(HALF), weights.clone()
    adam = torch.optim.AdamW([expected], 0.01, (0.0, 0.99), 1e-10, 0.5)
    for step in (1, 2, 3):
        gradients = torch.randn_like(cast) * (torch.rand_like(cast) < 0.7)
        update(weights, squares, gradients, cast, 0.01, 0.99, 1 - 0.01 * 0.5, step)
        expected.grad = gradients.float()
        adam.step()
    torch.testing.assert_close(weights, expected)
    assert torch.equal(cast, weights.to(HALF))


@pytest.mark.parametrize("length", [1, 131])
def test_fused_viterbi_finds_the_reference_path(length):
    targets = 5 * torch.randn(2, length, device=DEVICE)
    assert torch.equal(fused_best_path(targets), best_path(targets))
