"""Waterfill for any module: from a user's arguments to files."""

import ctypes
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgolf.errors import UserError, require
from pgolf.formats.artifact import Coded, Slice, StoredTensor, pack_tensors
from pgolf.formats.coders import ans_encode
from pgolf.formats.unpack import MODULE_MAGIC, unpack
from pgolf.quant.account import tensor_row
from pgolf.quant.allocation import Matrix, Rounding
from pgolf.quant.any_module.collect import Collector
from pgolf.quant.any_module.matrices import matrices_from
from pgolf.quant.any_module.module import AnyModule, Logits
from pgolf.quant.any_module.report import PackReport, bytes_of, largest_of, progress_lines
from pgolf.quant.any_module.rows import rows_of
from pgolf.system.files import refuse_foreign, write_atomically

_NATS_A_BIT = math.log(2) / 4  # what one more bit buys at level 0, where a weight's error costs 1/8 of a nat
_IF_BUFFERS = "A buffer is stored exactly: make it a parameter, or leave it out with persistent=False"


def pack(
    module: nn.Module,
    tokens: Any,
    path: str | Path,
    *,
    max_bytes: int,
    logits: Logits | None = None,
    held_out: int | None = None,
    seed: int = 1337,
) -> PackReport:
    """Pack any language model by water-filling, into a file of at most `max_bytes`. The module is left as it was.

    `tokens` is rows of training text, of any lengths, or a tokenizer's dict with an attention mask. Its last `held_out`
    rows, by default an eighth, only measure the result. `logits(tokens)` stands in for a forward pass that does not
    give logits.
    """
    return pack_sizes(module, tokens, {path: max_bytes}, logits=logits, held_out=held_out, seed=seed)[0]


def pack_sizes(
    module: nn.Module,
    tokens: Any,
    budgets: Mapping[Any, int],
    *,
    logits: Logits | None = None,
    held_out: int | None = None,
    seed: int = 1337,
) -> list[PackReport]:
    """`pack` for several budgets, which share one calibration. `budgets` gives each path its `max_bytes`."""
    rows, paths = rows_of(tokens), [_writable(path) for path in budgets]
    require(0 < len(paths) == len({path.resolve() for path in paths}), "each budget needs a path of its own")
    for size in budgets.values():
        require(isinstance(size, Real) and size >= 1, f"max_bytes={size!r} must be a positive number")
    held_out = max(1, len(rows) // 8) if held_out is None else held_out
    require(isinstance(held_out, Integral), f"held_out={held_out!r} must be a whole number of rows")
    require(0 < held_out < len(rows), f"held_out={held_out} must be from 1 to {len(rows) - 1}")
    require(isinstance(seed, Integral) and seed >= 0, f"seed={seed!r} must be a whole number, 0 or more")
    model, count = AnyModule(module, logits), len(rows) - held_out
    with model.apart():
        _check_room(model, min(budgets.values()))
        collector = Collector(model, [torch.from_numpy(row).to(model.device) for row in rows], seed)
        collector.run(count, progress_lines("Calibrating"))
        matrices = matrices_from(collector, progress_lines("Factorising"))
        _trim_heap()
        files = [_write(collector, matrices, *each) for each in zip(paths, budgets.values(), strict=True)]
        matrices.clear()  # the statistics make room for a second set of weights
        collector.moments.clear()
        _trim_heap()
        batches = list(map(collector.tokens_of, collector.batches(range(count, len(rows)))))
        return [_report(model, path, file, batches) for path, file in zip(paths, files, strict=True)]


def _trim_heap() -> None:
    """glibc keeps what one stage has freed, though the next stage's large tensors cannot use it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _writable(name: str | Path) -> Path:
    path = Path(name).expanduser()
    try:
        require(not path.is_dir(), f"{path} is a folder; name the file to write")
        refuse_foreign(path, MODULE_MAGIC)
        path.parent.mkdir(parents=True, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(prefix=path.name + 26 * "_", dir=path.parent))  # noqa: PTH106
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}") from None
    return path


def _buffers(model: AnyModule) -> list[StoredTensor]:
    """With any parameters of a type that is never rounded."""
    parameters = dict(model.parameters)
    names = [name for name in model.state if name not in parameters]
    return [StoredTensor(model.names[name], model.state[name], False, {}) for name in names]


def _take_more(buffers: list[StoredTensor], size: float) -> bool:
    return sum(stored.tensor.nbytes for stored in buffers) > size and len(pack_tensors(buffers, {}, "ans")) > size


def _check_room(model: AnyModule, max_bytes: float) -> None:
    """What buffers take is known before calibration."""
    if _take_more(buffers := _buffers(model), max_bytes):
        cause = f"max_bytes={max_bytes} cannot be met: the buffers alone take more"
        raise UserError(f"{cause}. The most bytes go to {largest_of(buffers, {})}. {_IF_BUFFERS}")


File = list[tuple[StoredTensor, int, str | None]]  # each tensor with the bytes that it takes, and any fallback


def _write(collector: Collector, matrices: dict[Slice, Matrix], path: Path, max_bytes: float) -> File:
    model = collector.model
    attempts: dict[int, tuple[list[StoredTensor], dict[str, Coded]]] = {}  # by their size
    places: dict[str, dict[str, Slice]] = {name: {} for name in model.state}
    for place in matrices:
        places[place.tensor][f"{place.tensor} at {place.offset}"] = place
    named = {key: matrices[place] for some in places.values() for key, place in some.items()}
    rounding = Rounding(named, _coded)

    def tensors_at(level: float) -> list[StoredTensor]:
        """Float16 is used where its error is known to cost less than the bits that it saves are worth."""
        tensors = []
        for name, tensor in model.state.items():
            worth = 16 * tensor.numel() * _NATS_A_BIT * 4**level
            may_round = collector.half_costs.get(name, math.inf) <= worth or bool(places[name])
            tensors.append(StoredTensor(model.names[name], tensor, may_round, places[name]))
        return tensors

    def write(level: float) -> bytes:
        coded, tensors = rounding.at(level, progress_lines("Rounding")), tensors_at(level)
        content = pack_tensors(tensors, coded, "ans")
        attempts.setdefault(len(content), (tensors, coded))
        return content

    try:
        content = rounding.fit(write, int(min(max_bytes, 2**62)), "max_bytes")
    except UserError as error:
        if not attempts:
            raise
        smallest = min(attempts)
        advice = f". {_IF_BUFFERS}" if _take_more(_buffers(model), smallest / 10) else ""
        raise UserError(f"{error}. The most bytes go to {largest_of(*attempts[smallest])}{advice}") from None
    write_atomically(path, content)
    tensors, coded = attempts[len(content)]
    fallbacks = {place.tensor: matrix.fallback for place, matrix in matrices.items() if matrix.fallback}
    return [(stored, bytes_of(stored, coded), fallbacks.get(stored.names[0])) for stored in tensors]


def _coded(codes: np.ndarray, side: dict[str, np.ndarray], fallback: str | None) -> Coded:
    return Coded({"component": "trellis"}, side, ans_encode(codes))


def _report(model: AnyModule, path: Path, file: File, batches: list[Tensor]) -> PackReport:
    state, advance, total = unpack(path), progress_lines("Measuring"), 0.0
    rows = {stored.names[0]: tensor_row(stored, state[stored.names[0]], size, note) for stored, size, note in file}
    for names in model.names.values():
        state |= dict.fromkeys(names, state[names[0]].to(model.device))
    for done, tokens in enumerate(batches, 1):
        with model.borrowed():
            exact = model.logits(tokens).log_softmax(-1)
        with model.borrowed(state):
            gaps = model.logits(tokens).log_softmax(-1).neg_().add_(exact)
        total += float(gaps.masked_fill_(exact.isneginf(), 0).mul_(exact.exp_()).sum())
        advance(done / len(batches))
    kl = max(total / sum(map(torch.numel, batches)), 0.0)  # rounding can take a tiny one below 0
    return PackReport(path.stat().st_size, kl, rows)
