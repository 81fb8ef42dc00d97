import ast
import copy
import lzma
import re
import runpy
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiny import CPU, VOCABULARY, random_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import pgolf
from pgolf.cli import standalone
from pgolf.formats.registry import ROOT
from pgolf.quant.any_module import collect, matrices
from pgolf.quant.any_module.collect import Collector
from pgolf.quant.any_module.module import AnyModule
from pgolf.quant.fisher import curvatures
from pgolf.submission.bundle import _bound
from pgolf.submission.standalone import _PACK, _UNPACK, _in_one_scope

WORDS, WIDTH, PLENTY = 40, 16, 10**6
TOKENS = torch.randint(WORDS, (9, 16), generator=torch.Generator().manual_seed(0))


class Motley(nn.Module):
    """Uses its weights in every way that scripts do."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True, dropout=0.5)
        for name, shape in {"bank": [3], "conv1d": [], "left": [], "experts": [2], "indexed": [], "added": []}.items():
            setattr(self, name, nn.Parameter(torch.randn(*shape, WIDTH, WIDTH) / 8))
        self.huge = nn.Parameter(torch.tensor(1e6), requires_grad=False)
        self.register_buffer("calls", torch.tensor(2**40 + 1))
        self.register_buffer("mask", torch.full((16, 16), -torch.inf).triu(1))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("nothing", torch.zeros(0))
        with torch.inference_mode():
            self.cached = torch.ones(WIDTH)

    def forward(self, tokens):
        self.calls += 1
        x = self.embed(tokens)
        x += self.indexed[tokens % WIDTH] + self.added
        x = x + self.twice(self.twice(x * self.cached.to(x.dtype)).relu_())
        x = x + self.attention(x, x, x, attn_mask=self.mask)[0]
        x = x + F.linear(x, self.bank[0].double().to(x.dtype)).tanh() @ (0.5 * self.bank[2])
        x = x + torch.addmm(self.twice.bias, x.flatten(0, 1), self.conv1d).view_as(x)
        x = x + (self.left @ x.flatten(0, 1).T).T.reshape(x.shape)
        x = x + torch.bmm(x.flatten(0, 1).expand(2, -1, -1), self.experts).tanh().sum(0).view_as(x)
        return 5 * torch.tanh(self.head(x) / 20)


def plain():
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WORDS))


def same(one, other):
    return one.keys() == other.keys() and all(
        one[name].dtype == other[name].dtype and torch.equal(one[name], other[name]) for name in one
    )


def curvatures_of(module, text, logits=None):
    """G and H of each matrix."""
    model = AnyModule(module, logits)
    with model.apart():
        collector = Collector(model, list(text), seed=0)
        collector.run(len(text), lambda done: None)
    return {matrix: moments.factors() for matrix, moments in collector.moments.items()}


@pytest.fixture(scope="module")
def motley(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Motley(), tmp_path_factory.mktemp("motley") / "model.pgolf"
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        packed = pgolf.pack(module, TOKENS.numpy().astype(np.uint16), path, max_bytes=6500)
    assert torch.equal(random_state, torch.get_rng_state())
    return SimpleNamespace(module=module, before=before, path=path, packed=packed)


def test_matrices_are_found_by_use(motley):
    tensors = motley.packed.tensors
    whole = {"embed.weight", "twice.weight", "attention.in_proj_weight", "attention.out_proj.weight"}
    whole |= {"conv1d", "left", "experts", "indexed", "bank", "added"}
    assert {name for name, tensor in tensors.items() if tensor.quantized} == whole
    assert set(motley.packed.unquantized) == tensors.keys() - whole - {"nothing"}
    assert tensors["embed.weight"].tied == ("head.weight",)
    assert max(tensor.error for tensor in tensors.values()) < 0.3
    *lines, _ = str(motley.packed).splitlines()[1:]
    assert {line.split()[0] for line in lines} == whole | {"mask", "everything"}  # the mask takes over 1% of the file
    assert sum(int(re.findall(r" ([\d,]+)", line)[1].replace(",", "")) for line in lines) == motley.packed.bytes


def test_the_module_is_left_as_it_was(motley):
    assert same(motley.module.state_dict(), motley.before)
    assert all(module.training for module in motley.module.modules())
    assert all(parameter.grad is None for parameter in motley.module.parameters())
    assert not motley.module.huge.requires_grad
    assert motley.module.cached.is_inference()


def test_the_file_fits_loads_strictly_and_has_the_reported_divergence(motley):
    assert 0.99 * 6500 < motley.path.stat().st_size == motley.packed.bytes <= 6500
    state, exact, packed = pgolf.unpack(motley.path), Motley().eval(), Motley().eval()
    for name in ("calls", "mask", "flags", "nothing", "huge"):
        assert torch.equal(state[name], motley.before[name])
    exact.load_state_dict(motley.before)
    packed.load_state_dict(state)
    with torch.no_grad():
        p, q = (module(TOKENS[-1:])[0].log_softmax(-1) for module in (exact, packed))
    assert motley.packed.kl == pytest.approx(F.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=1e-3)


class Derived(nn.Module):
    """No weight here is multiplied as it is stored."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.conv, self.lstm = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.LSTM(WIDTH, WIDTH, batch_first=True)
        for name in ("gate", "up", "rounded", "normed", "masked", "sliced", "saved"):
            setattr(self, name, nn.Parameter(torch.randn(WIDTH, WIDTH) / 4))
        self.positions = nn.Parameter(torch.randn(48, WIDTH) / 4)
        self.stack, self.flat = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 4), nn.Parameter(torch.randn(1024) / 8)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions[: tokens.shape[1]]
        gate, up = F.linear(x, torch.cat([self.gate, self.up])).chunk(2, -1)
        x = x + F.linear(gate.sigmoid() * up, self.rounded + (self.rounded.round(decimals=2) - self.rounded).detach())
        x = x + F.linear(x, F.normalize(self.normed)).tanh() + (x @ self.masked.tril()).tanh()
        x = x + F.linear(x[..., :8], self.sliced[:, :8]).tanh() + F.linear(x[..., 8:], self.sliced[:, 8:]).tanh()
        x = x + self.conv(x.mT).mT.tanh() + self.lstm(x)[0] + (x @ self.flat.view(WIDTH, -1).sin())[..., :WIDTH]
        x = x + checkpoint(lambda x: (x @ self.saved).tanh(), x, use_reentrant=True)
        ends = torch.tensor([tokens.numel() // 2, tokens.numel()], dtype=torch.int32, device=x.device)
        return self.head(x + torch._grouped_mm(x.flatten(0, 1), self.stack.mT, offs=ends).view_as(x))


@pytest.fixture(scope="module", params=[Motley, Derived])
def curved(request):
    torch.manual_seed(0)
    module, text = request.param().eval(), torch.randint(WORDS, (128, 16))
    return module, text, curvatures_of(module, text)


@torch.no_grad()
def test_curvature_predicts_what_noise_costs(curved):
    module, text, curvatures = curved
    exact, ratios = module(text).double().log_softmax(-1), {}
    for matrix, (outputs, inputs) in curvatures.items():
        weight, predicted, measured = matrix.of(module.get_parameter(matrix.tensor).data.flatten()), 0, 0
        for _ in range(8):
            noise = 1e-2 * torch.randn(weight.shape)
            weight += noise
            measured += (exact.exp() * (exact - module(text).double().log_softmax(-1))).sum()
            weight -= noise
            predicted += ((outputs.diag() if outputs.ndim == 1 else outputs) @ noise @ inputs * noise).sum() / 2
        if measured > 1e-6:  # one matrix of the bank is not used
            ratios[matrix.tensor, matrix.offset] = float(predicted / measured)
    assert {name for name, _ in ratios} == {name for name, tensor in module.named_parameters() if tensor.numel() > 255}
    assert {place: ratio for place, ratio in ratios.items() if not 0.6 < ratio < 1.6} == {}


@pytest.mark.slow
def test_positions_beyond_the_calibrated_length_are_rounded_like_the_others(tmp_path):
    module = Derived()
    pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=9000)
    errors = pgolf.unpack(tmp_path / "model.pgolf")["positions"] - module.positions
    assert errors[16:].std() < 1.5 * errors[:16].std()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_file_from_any_device_has_its_divergence_on_a_cpu(device, tmp_path):
    exact, path, text = Derived().eval(), tmp_path / "model.pgolf", torch.randint(WORDS, (32, 16))
    loaded = copy.deepcopy(exact)
    packed = pgolf.pack(copy.deepcopy(exact).to(device), text, path, max_bytes=9000, held_out=1)
    assert packed.unquantized == ["conv.bias", "lstm.bias_ih_l0", "lstm.bias_hh_l0"]
    loaded.load_state_dict(pgolf.unpack(path))
    with torch.no_grad():
        p, q = (module(text[-1:])[0].log_softmax(-1) for module in (exact, loaded))
    assert packed.kl == pytest.approx(F.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=0.05)
    assert packed.kl < 0.01 * F.kl_div(p.roll(1, 0), p, log_target=True, reduction="batchmean")  # another token's


def test_bfloat16_matmuls_give_the_curvature_of_float32_ones(monkeypatch):
    module, text = (
        nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)),
        torch.randint(64, (8, 128)),
    )
    exact = curvatures_of(module, text)
    monkeypatch.setattr(collect, "_WORTH_BFLOAT16", 0)
    for matrix, factors in curvatures_of(module, text).items():
        for found, wanted in zip(factors, exact[matrix], strict=True):
            assert (found - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    "overrides", [[], ["model/head=untied", "model/embedding=bigram_hash"], ["model.embedding_rank=16"]], ids=str
)
def test_a_pgolf_model_has_the_same_curvature_as_a_foreign_module(overrides):
    model, text = random_model(*overrides), torch.randint(VOCABULARY, (5, 32))
    found = curvatures_of(model, text, lambda tokens: model.logits(model(tokens)[0]))
    foreign = {f"{at.tensor}/{side}": moment for at in found for side, moment in found[at]._asdict().items()}
    own = {key.replace("/", ".weight/"): moment for key, moment in curvatures(model, text, CPU, seed=0).items()}
    for key, moment in own.items():
        assert (foreign[key] - moment).norm() < 1e-3 * moment.norm(), key


def test_rows_that_calibration_never_read_keep_a_share():
    found = curvatures_of(plain(), torch.arange(32).view(4, 8))
    [shares] = (factors.outputs for matrix, factors in found.items() if matrix.tensor == "0.weight")
    assert shares[32:].min() > 0.25 * shares.mean()


def test_wrappers_and_kinds_of_output_give_the_same_file(tmp_path):
    module = plain()

    def content(module, logits=None):
        pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=PLENTY, logits=logits)
        return (tmp_path / "model.pgolf").read_bytes()

    expected = content(module)
    assert content(module, lambda tokens: (module(tokens).flatten(0, 1), None)) == expected
    assert content(module, lambda tokens: SimpleNamespace(logits=module(tokens))) == expected
    assert content(module, torch.compile(module, fullgraph=True)) == expected
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert content(nn.parallel.DistributedDataParallel(torch.compile(module))) == expected
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bfloat16_autocast_and_tables_in_blocks(dtype, device, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK_ROWS", 16)
    module = plain().to(device, dtype)
    with torch.autocast(device, torch.bfloat16):
        packed = pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=PLENTY)
    assert packed.unquantized == ["1.bias", "3.bias"]
    assert 0 < packed.kl < 1e-3
    for name, tensor in pgolf.unpack(tmp_path / "model.pgolf").items():
        torch.testing.assert_close(tensor, module.state_dict()[name].cpu(), atol=0.05, rtol=0)


def test_buffers_that_fill_the_budget_are_refused_before_calibration_unless_they_compress(tmp_path):
    path = tmp_path / "model.pgolf"
    module = Around(lambda *_: pytest.fail("it calibrated"), table=nn.Buffer(torch.randn(64, 64)))
    with pytest.raises(pgolf.UserError, match=r"buffers alone .* go to table \(.*persistent=False"):
        pgolf.pack(module, TOKENS, path, max_bytes=5000)
    assert pgolf.pack(Around(table=nn.Buffer(torch.ones(64, 64).tril())), TOKENS, path, max_bytes=5000).bytes <= 5000


def test_a_budget_that_cannot_be_met_names_one_that_can(tmp_path):
    module, path = plain(), tmp_path / "model.pgolf"
    with pytest.raises(pgolf.UserError, match=r"^max_bytes=100 cannot be met") as error:
        pgolf.pack(module, TOKENS, path, max_bytes=100)
    assert not path.exists()
    assert "buffer" not in str(error.value)
    smallest = int(re.findall(r"is (\d+)\. The most bytes go to [03]\.weight", str(error.value))[0])
    assert pgolf.pack(module, TOKENS, path, max_bytes=smallest).bytes <= smallest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": TOKENS[0]}, r"\(rows, length\)"),
        ({"tokens": TOKENS.float()}, "whole numbers"),
        ({"tokens": TOKENS + WORDS}, "of 0.weight, which has 40 rows"),
        ({"tokens": {"input_ids": TOKENS, "attention_mask": TOKENS[:, 1:]}}, "differ in shape"),
        ({"tokens": ["some", "text"]}, "list of rows"),
        ({"max_bytes": float("nan")}, "positive number"),
        ({"path": f"{__file__}/model.pgolf", "logits": lambda tokens: 1 / 0}, "cannot be written"),
        ({"logits": lambda tokens: 1 / 0}, "ZeroDivisionError.*pass logits="),
        ({"logits": lambda tokens: torch.zeros(*tokens.shape, WIDTH)}, "cannot be logits for token 39"),
        ({"logits": lambda tokens: torch.ones(*tokens.shape, WORDS) / WORDS}, "probabilities"),
        ({"tokens": 2 * [[[1, 2], [3]]]}, "list of rows"),
        ({"held_out": 9}, "from 1 to 8"),
        ({"held_out": 0.25}, "whole number of rows"),
        ({"seed": -1}, "0 or more"),
        ({"logits": lambda tokens: torch.zeros(())}, "pass logits="),
        ({"logits": lambda tokens: torch.zeros(*tokens.shape, WORDS)}, "no gradient"),
    ],
)
def test_mistakes_are_named(change, message, tmp_path):
    module = plain()
    with pytest.raises(pgolf.UserError, match=message):
        pgolf.pack(module, **{"tokens": TOKENS, "path": tmp_path / "model.pgolf", "max_bytes": PLENTY} | change)
    assert module.training


def test_padding_and_the_form_of_the_rows_change_nothing(tmp_path):
    module, lengths = plain(), torch.arange(9) + 6
    mask = torch.arange(16) >= 16 - lengths[:, None]
    ragged = [row[seen].tolist() for row, seen in zip(TOKENS, mask, strict=True)]
    padded = {"input_ids": TOKENS.masked_fill(~mask, -100), "attention_mask": mask.long()}
    reports = [
        pgolf.pack(module, rows, tmp_path / "model.pgolf", max_bytes=float("inf"))
        for rows in (ragged, padded, [{"input_ids": torch.tensor([row])} for row in [[], *ragged]])
    ]
    assert reports[0] == reports[1] == reports[2]


def test_several_budgets_share_a_calibration_and_give_the_files_of_one_each(tmp_path):
    module, calls = plain(), []
    module.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    alone = pgolf.pack(module, TOKENS, tmp_path / "alone", max_bytes=2200)
    once = sum(calls)
    large, small = pgolf.pack_sizes(module, TOKENS, {tmp_path / "large": 2600, tmp_path / "small": 2200})
    assert sum(calls) == 2 * once
    assert (tmp_path / "small").read_bytes() == (tmp_path / "alone").read_bytes()
    assert large.kl < small.kl == alone.kl


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gains, self.zeros = nn.Parameter(torch.tensor([1] + 15 * [1e-8])), nn.Parameter(torch.zeros(32, 32))

    def forward(self, tokens):
        x = self.embed(tokens) * self.gains * torch.tensor([1] + 15 * [1e8])
        y = torch.zeros_like(x)
        for number in (tokens // 10).unique().tolist():
            y[tokens // 10 == number] = self.experts[number](x[tokens // 10 == number])
        return self.head(x + y)


def test_what_calibration_hardly_reaches_and_what_float16_would_harm(tmp_path):
    module, rows = Experts(), TOKENS % 20
    rows[3, 3] = 25
    packed = pgolf.pack(module, rows, tmp_path / "model.pgolf", max_bytes=3200)
    busy, _, *others = (packed.tensors[f"experts.{number}.weight"] for number in range(4))
    for rare in others:
        assert rare.error < busy.error
        assert rare.bytes < busy.bytes
    state = pgolf.unpack(tmp_path / "model.pgolf")
    assert torch.equal(state["gains"], module.gains)
    assert not state["zeros"].any()
    assert packed.tensors["head.bias"].rest_stored_as == torch.float16


class Around(nn.Module):
    """`middle(self, x, tokens)` is added to the embedding. A norm follows."""

    def __init__(self, middle=lambda self, x, tokens: 0, **attributes):
        super().__init__()
        self.embed, self.head, self.middle = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(F.rms_norm(x + self.middle(self, x, tokens), [WIDTH], eps=1e-12))


def random_weights(*shape):
    return nn.Parameter(torch.randn(shape) / 4)


def test_a_tied_weight_has_the_curvature_of_one_with_a_single_name():
    module = Around(lambda self, x, _: x @ self.weight.sin(), weight=random_weights(WIDTH, WIDTH))
    wanted = curvatures_of(module, TOKENS)
    module.alias = module.weight
    torch.testing.assert_close(curvatures_of(module, TOKENS), wanted)


@torch.library.custom_op("pgolf_tests::mm", mutates_args=())
def own_mm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight)


own_mm.register_autograd(
    lambda context, g: (g @ context.inputs[1], g.flatten(0, 1).T @ context.inputs[0].flatten(0, 1)),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs),
)


def with_a_view():
    weight = random_weights(WIDTH, WIDTH)
    return Around(lambda self, x, _: x @ self.view, weight=weight, view=weight.data.T)


def with_shared_memory():
    weight = random_weights(WIDTH, WIDTH)
    return Around(lambda self, x, _: (x @ self.up).tanh() @ self.down, up=weight, down=nn.Parameter(weight.data.T))


def with_a_cache():
    def middle(self, x, tokens):
        self.seen.append(tokens)
        return x @ self.cache.setdefault("weight", self.weight.tanh()) * len(self.seen)

    return Around(middle, weight=random_weights(WIDTH, WIDTH), cache={}, seen=[])


def with_an_operator():
    return Around(lambda self, x, _: own_mm(x, self.weight), weight=random_weights(WIDTH, WIDTH))


def with_float8():
    weight = nn.Parameter(torch.randn(WIDTH, WIDTH).to(torch.float8_e4m3fn))
    return Around(lambda self, x, _: x @ self.weight.float(), weight=weight, empty=random_weights(0, 4))


@pytest.mark.parametrize("build", [with_a_view, with_shared_memory, with_a_cache, with_an_operator, with_float8])
def test_odd_modules_get_the_divergence_of_their_file(build, tmp_path):
    module, loaded = build(), build()
    before = copy.deepcopy(module.state_dict())
    packed = pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=2300)
    assert same(module.state_dict(), before)
    loaded.load_state_dict(pgolf.unpack(tmp_path / "model.pgolf"))
    with torch.no_grad():
        p, q = (each(TOKENS[-1:])[0].log_softmax(-1) for each in (module, loaded))
    assert packed.kl == pytest.approx(F.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=1e-2)


@pytest.mark.parametrize("hidden", [1.0, -1e9, -torch.inf])
def test_a_mask_that_is_a_parameter_stays_exact(hidden, tmp_path):
    mask = nn.Parameter(torch.full((16, 16), hidden).triu(1), requires_grad=False)
    module = Around(lambda self, x, _: (x @ x.mT / 16 + self.mask).softmax(-1) @ x, mask=mask)
    pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=1800)
    assert torch.equal(pgolf.unpack(tmp_path / "model.pgolf")["mask"], mask)


def test_a_padding_row_stays_zero_and_takes_no_bits_from_the_head(tmp_path):
    module = Around(embed=nn.Embedding(WORDS, WIDTH, padding_idx=1))
    assert (TOKENS[:-1] == 1).any()
    packed = pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=1900)
    assert pgolf.unpack(tmp_path / "model.pgolf")["embed.weight"][1].abs().max() < 1e-12
    assert packed.tensors["head.weight"].error < packed.tensors["embed.weight"].error
    assert packed.unquantized == []


@pytest.mark.slow
def test_a_router_is_rounded_finely_though_its_choice_has_no_gradient(tmp_path):
    def middle(self, x, tokens):
        return self.experts[(x @ self.router).argmax(-1)] + (x @ self.wide).tanh() @ self.narrow

    shapes = {"router": (WIDTH, 16), "experts": (16, WIDTH), "wide": (WIDTH, 256), "narrow": (256, WIDTH)}
    module = Around(middle, **{name: random_weights(*shape) for name, shape in shapes.items()})
    tensors = pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=5000).tensors
    assert tensors["router"].quantized
    assert tensors["router"].error < 0.02 < tensors["head.weight"].error


def test_an_untraced_table_keeps_the_rows_that_calibration_missed(tmp_path):
    module = Around(
        lambda self, x, tokens: self.bag(7 * tokens.view(-1, 1)).view_as(x), bag=nn.EmbeddingBag(280, WIDTH)
    )
    assert pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=5000).tensors["bag.weight"].error < 0.3


def test_a_long_convolution_is_one_matrix():
    module = Around(lambda self, x, _: self.conv(x.mT).mT, conv=nn.Conv1d(WIDTH, WIDTH, 17, padding=8))
    assert [place.shape for place in curvatures_of(module, TOKENS) if place.tensor == "conv.weight"] == [(16, 16 * 17)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.jit.script(plain()), "before torch.jit"),
        (lambda: Around(spare=nn.LazyLinear(4)), "spare.weight is lazy"),
        (lambda: Around(lambda self, x, _: (x - x.detach()).sqrt()), "gradient of embed.weight overflows"),
        (lambda: Around(table=nn.Buffer(torch.randn(1200))), r"smallest.* go to table \(.*persistent=False"),
    ],
)
def test_modules_that_cannot_be_packed_are_told_why(build, message, tmp_path):
    with pytest.raises(pgolf.UserError, match=message):
        pgolf.pack(build(), TOKENS, tmp_path / "model.pgolf", max_bytes=5000)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_from_inference_mode_under_another_default_dtype(dtype, tmp_path, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    with torch.inference_mode():
        module = plain()
    assert 0 < pgolf.pack(module, TOKENS, tmp_path / "model.pgolf", max_bytes=PLENTY).kl < 1e-3


def test_a_forward_pass_that_needs_targets_is_told_of_logits(tmp_path):
    with pytest.raises(pgolf.UserError, match="pass logits="):
        pgolf.pack(nn.Bilinear(2, 2, 2), TOKENS, tmp_path / "model.pgolf", max_bytes=PLENTY)


def test_damaged_files_are_refused(motley, tmp_path):
    content, path = motley.path.read_bytes(), tmp_path / "bad.pgolf"
    for bad, message in (
        (content[:-1], "checksum"),
        (content[:99] + bytes([content[99] ^ 1]) + content[100:], "checksum"),
        (content[:6] + b"\x63\0" + content[8:], "version 99"),
        (content[:20], "cut, corrupt"),
        (b"", "did not write it"),
    ):
        path.write_bytes(bad)
        with pytest.raises(pgolf.UserError, match=message):
            pgolf.unpack(path)


def pasted(command, capsys):
    """The source that the command prints, and the names that it defines."""
    command([])
    source = capsys.readouterr().out
    nodes = list(ast.walk(ast.parse(source)))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy", "torch", "constriction"}
    exec(source, script := {})
    return source, {name: value for name, value in script.items() if name != "__builtins__"}


def test_the_decoder_is_small_and_equals_unpack_without_pgolf(motley, capsys):
    source, script = pasted(standalone.decoder, capsys)
    assert len(lzma.compress(source.encode())) <= 4000
    assert script.keys() == {"unpack"}
    assert same(script["unpack"](str(motley.path)), pgolf.unpack(motley.path))


@pytest.mark.slow
def test_the_packer_is_small_and_writes_the_same_file_without_pgolf(motley, capsys, tmp_path):
    source, script = pasted(standalone.packer, capsys)
    assert len(lzma.compress(source.encode())) <= 20_000
    assert script.keys() == {"_pgolf", "pack", "unpack"}
    path = tmp_path / "model.pgolf"
    report = script["pack"](module=motley.module, tokens=TOKENS, path=path, max_bytes=6500)
    assert path.read_bytes() == motley.path.read_bytes()
    assert str(report) == str(motley.packed)
    assert same(script["unpack"](path), pgolf.unpack(path))
    with pytest.raises(Exception, match="cannot be met") as refusal:
        script["pack"](motley.module, TOKENS, path, max_bytes=10)
    assert refusal.typename == "UserError"


def test_no_name_in_the_packer_has_two_meanings():
    [scope] = ast.parse(f"def scope():\n{_in_one_scope(_PACK, _UNPACK)}").body
    names = Counter(name for statement in scope.body for name in _bound(statement))
    assert names["pack"] == 1
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.slow
@pytest.mark.parametrize("installed", [True, False], ids=["pgolf", "packer"])
def test_the_example_script_packs_and_with_pgolf_passes_its_audit(installed, tmp_path, monkeypatch, capsys):
    if not installed:
        packer = SimpleNamespace(**pasted(standalone.packer, capsys)[1])
        monkeypatch.setitem(sys.modules, "packer", packer)
        monkeypatch.setitem(sys.modules, "pgolf", None)
    settings = {"WIDTH": 16, "SEQ_LEN": 8, "ITERATIONS": 30, "MAX_BYTES": 8000, "ARTIFACT": tmp_path / "model.pgolf"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    runpy.run_path(str(ROOT / "examples/own_model/train_gpt.py"), run_name="__main__")
    printed = capsys.readouterr().out
    exact, packed = map(float, re.findall(r"val_bpb: (\S+)", printed))
    assert 0 < abs(packed - exact) < 0.05
    assert settings["ARTIFACT"].stat().st_size <= 8000
    assert re.findall(r"^(\S+) .* unquantized", printed, re.MULTILINE) == []
