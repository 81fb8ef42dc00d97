"""The kernels without a GPU: run in Triton's interpreter, and compiled. test_scan_triton.py compiles the scan's."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from offline_triton import compiling_for, run_interpreted

from pgolf.kernels.attention.fused import fused_projected_attention, fused_segment_attention
from pgolf.kernels.attention.projected import Heads
from pgolf.kernels.loss.fused import fused_loss, fused_training_loss
from pgolf.kernels.mlp.fp8 import fp8_residual_mlp
from pgolf.kernels.mlp.fused import fused_mlp
from pgolf.kernels.muon.fused import fused_nesterov
from pgolf.kernels.residual import Skip
from pgolf.kernels.residual.fused import fused_enter_layer
from pgolf.kernels.trellis.fused import fused_best_path

pytestmark = pytest.mark.slow
INTERPRETED = ["test_kernels.py", "test_projected_attention.py", "test_scan_interpreted.py"]


def test_kernels_match_their_references_in_the_interpreter():
    run_interpreted(*(Path(__file__).with_name(name) for name in INTERPRETED))


def test_an_interpreted_run_that_skips_is_a_failure(tmp_path):
    (tmp_path / "test_idle.py").write_text("import pytest\ndef test_idle(): pytest.skip()")
    with pytest.raises(AssertionError, match="1 skipped"):
        run_interpreted(tmp_path / "test_idle.py")


def test_kernels_compile_for_hopper():
    x, up, down = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(256, 512), (1536, 512), (512, 1536)])
    head, targets = torch.empty(8192, 512, dtype=torch.bfloat16), torch.zeros(256, dtype=torch.int64)
    with compiling_for(90) as forward:
        y = fused_mlp(x.requires_grad_(), up, down, 0.5)
        fused_loss(x, head, targets, 30, 1)
        fused_training_loss(x, head, targets, 30, 1)
        entered = fused_enter_layer(x, Skip(x, *torch.empty(2, 512)), x, torch.empty(2, 512), 0.5, False)
        fused_nesterov(*torch.empty(2, 3, 8, 512), torch.tensor(0.9), True, torch.bfloat16)
        fused_best_path(torch.empty(2, 300))
    with compiling_for(90) as backward:
        (y.sum() + sum(entered).sum()).backward()
    assert (len(forward), len(backward)) == (7, 2)
    for kernels in (forward, backward):
        assert "wgmma" in kernels["mlp_matmul_kernel"].asm["ptx"]
        assert all(kernel.metadata.shared <= 113 * 1024 for kernel in kernels.values())  # room for two programs


def test_the_fp8_mlp_compiles_for_hopper():
    x, up, down = (torch.zeros(shape, dtype=torch.bfloat16) for shape in [(16, 512), (256, 512), (512, 256)])
    with compiling_for(90) as forward:
        y = fp8_residual_mlp(x.requires_grad_(), x, up, down, 0.5, 0.3)
    with compiling_for(90) as backward:
        y.sum().backward()
    assert (len(forward), len(backward)) == (2, 4)
    for kernels in (forward, backward):
        for name, programs in {"fp8_hidden_kernel": 2, "fp8_output_kernel": 2}.items():
            assert ".f32.e4m3.e4m3" in kernels[name].asm["ptx"]
            assert kernels[name].metadata.shared <= 226 * 1024 / programs
    assert "ldmatrix.sync.aligned.m8n8.x4.trans" in backward["fp8_weight_gradient_kernel"].asm["ptx"]


def test_attention_with_all_its_options_compiles_for_hopper():
    heads = Heads(kv_heads=2, size=64, rotating=16, base=1e4, value_silu=True, exclude_self=True)
    projected = torch.empty(1, 256, 512 + 64, dtype=torch.bfloat16, requires_grad=True)  # with the gates' columns
    with compiling_for(90) as kernels:
        fused_projected_attention(projected, torch.ones(4), torch.zeros(1, 256).long(), 2048, heads).sum().backward()
    assert len(kernels) == 5
    assert sum("wgmma" in kernel.asm["ptx"] for kernel in kernels.values()) == 3
    assert all(kernel.metadata.shared <= 113 * 1024 for kernel in kernels.values())


def test_the_widest_attention_suits_a_consumer_card(monkeypatch):
    monkeypatch.setattr("pgolf.kernels.attention.fused._has_tma", lambda device: False)
    heads = torch.empty(1, 2, 256, 128, dtype=torch.bfloat16, requires_grad=True)
    with compiling_for(86) as kernels:
        fused_segment_attention(heads, heads, heads, torch.zeros(1, 256).long(), 2048).sum().backward()
    assert len(kernels) == 3
    for kernel in kernels.values():
        assert kernel.metadata.shared <= 99 * 1024
        assert "ld.global.b16" not in kernel.asm["ptx"]
