"""The Mamba-3 scan's back ends side by side on a GPU: time, kernels, errors, and growth with length.

    python benchmarks/scan.py [--back-ends triton mamba_ssm] [--batch 32] [--length 4096]

Each is compiled, and timed in bf16 from the input projection's output to the gated y, at hybrid7's shape.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pgolf.errors import UserError
from pgolf.kernels.scan import Scan, ScanShape, ScanState, ScanWeights, load_scan
from pgolf.kernels.scan.reference import chunked_scan

SHAPE = ScanShape(heads=16, head_size=64, state_size=64, groups=1, angles=16)
SECTIONS = ["z", "v", "B", "C", "δ", "a", "τ", "ω"]
LENGTHS = [1024, 2048, 4096, 8192, 16384]
CUDA = torch.device("cuda")
HEAD_START = 40_000_000  # GPU cycles, about 20 ms

Layer = Callable[[Tensor, ScanWeights], Tensor]
Problem = tuple[Tensor, ScanWeights, Tensor]  # projected, weights, and the gradient of y


def problem(batch: int, length: int) -> Problem:
    """Unit normal inputs, and weights scattered about their initial values."""
    torch.manual_seed(0)
    normal, heads, size = partial(torch.randn, device=CUDA), SHAPE.heads, SHAPE.state_size
    dt_bias = torch.logspace(-3, -1, heads, device=CUDA).expm1().log()
    weights = [dt_bias, *(1 + 0.5 * normal(s) for s in [(heads, size), (heads, size), size, size, heads])]
    projected = normal(batch, length, sum(SHAPE.sections), dtype=torch.bfloat16)
    d_y = normal(batch, length, heads * SHAPE.head_size, dtype=torch.bfloat16)
    return projected.requires_grad_(), ScanWeights(*(w.requires_grad_() for w in weights)), d_y


def as_layer(scan: Scan) -> Layer:
    return lambda projected, weights: scan(projected, weights, SHAPE)[0]


def train(layer: Layer, projected: Tensor, weights: ScanWeights, d_y: Tensor) -> list[Tensor]:
    y = layer(projected, weights)
    return [y.detach(), *torch.autograd.grad(y, [projected, *weights], d_y)]


def milliseconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The median device time. The host gets a head start, as in a training step, so launches do not count."""
    work()
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def print_table(title: str, header: list[str], rows: list[list[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row), "|")


def report_times(layers: dict[str, Layer], inputs: Problem) -> None:
    projected, weights, d_y = inputs
    source = projected.detach()
    bandwidth = 2 * source.nbytes / milliseconds(partial(torch.empty_like(source).copy_, source))  # bytes per ms
    traffic = 3 * projected.nbytes + 2 * d_y.nbytes  # each pass reads its inputs and writes its output once
    limit = traffic / bandwidth

    times = {name: milliseconds(partial(train, layer, *inputs)) for name, layer in layers.items()}
    rows: list[list[object]] = []
    for name, layer in layers.items():
        forward = milliseconds(partial(layer, projected, weights))
        before = torch.cuda.memory_allocated()
        y = layer(projected, weights)
        saved = round((torch.cuda.memory_allocated() - before - y.nbytes) / 2**20)
        del y
        rows.append([name, forward, times[name], max(times.values()) / times[name], times[name] / limit, saved])
    print_table(
        f"The limit is {limit:.2f} ms: {traffic / 1e9:.2f} GB at the {bandwidth / 1e9:.2f} TB/s of a copy.",
        ["Back end", "Forward, ms", "With backward, ms", "Speed-up", "Times the limit", "Saved for backward, MiB"],
        rows,
    )


def report_kernels(name: str, work: Callable[[], object], repeats: int = 5) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:  # only the trace tells a kernel's resources
        trace = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"]

    times: dict[tuple[str, int, float], float] = defaultdict(float)
    for event in events:
        kernel = event["name"], event["args"]["registers per thread"], event["args"]["shared memory"] / 1024
        times[kernel] += event["dur"] / 1000 / repeats
    rows: list[list[object]] = [[k[0][:48], *k[1:], time] for k, time in times.items() if time >= 0.02]
    rows.append(["others", "", "", sum(time for time in times.values() if time < 0.02)])
    print_table(f"Kernels of {name}.", ["Kernel", "Registers", "Shared memory, KiB", "ms"], rows)


def report_errors(layers: dict[str, Layer], inputs: Problem) -> None:
    def by_name(results: list[Tensor]) -> dict[str, Tensor]:
        y, d_projected, *d_weights = results
        gradients = [*d_projected.split(SHAPE.sections, -1), *d_weights]
        return {"y": y} | {f"d {n}": g for n, g in zip([*SECTIONS, *ScanWeights._fields], gradients, strict=True)}

    projected, weights, d_y = inputs
    exact_weights = ScanWeights(*(w.double() for w in weights))
    exact = by_name(train(as_layer(chunked_scan), projected.double(), exact_weights, d_y.double()))
    results = [by_name(train(layer, *inputs)) for layer in layers.values()]
    rows = [[name, *(100 * ((r[name] - t).norm() / t.norm()).item() for r in results)] for name, t in exact.items()]
    print_table("Relative errors against float64, %.", ["", *layers], rows)


def report_growth(layers: dict[str, Layer], tokens: int) -> None:
    rows: list[list[object]] = []
    for length in (n for n in LENGTHS if n <= tokens):
        inputs = problem(tokens // length, length)
        times = [milliseconds(partial(train, layer, *inputs), 10) for layer in layers.values()]
        rows.append([f"{tokens // length} × {length}", *times])
    print_table("Forward and backward at a constant number of tokens, ms.", ["Tokens", *layers], rows)


@torch.no_grad()
def report_sampling(scan: Scan, batch: int, steps: int = 100) -> None:
    token, weights, _ = problem(batch, 1)
    state, graph = scan(token, weights, SHAPE, ScanState.zeros(SHAPE, token))[1], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(steps):
            state = scan(token, weights, SHAPE, state)[1]
    print(f"\nOne triton step for {batch} rows, in a CUDA graph: {1000 * milliseconds(graph.replay) / steps:.1f} µs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--back-ends", nargs="+", default=["triton", "mamba_ssm"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=4096)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    try:
        scans = dict(load_scan(name, SHAPE, CUDA) for name in options.back_ends)
    except UserError as error:
        parser.error(str(error))

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.batch} × {options.length} tokens")
    layers: dict[str, Layer] = {name: torch.compile(as_layer(scan), fullgraph=True) for name, scan in scans.items()}
    inputs = problem(options.batch, options.length)
    report_times(layers, inputs)
    report_errors(layers, inputs)
    if "triton" in scans:
        report_sampling(scans["triton"], options.batch)
    for name, layer in layers.items():
        report_kernels(name, partial(train, layer, *inputs))
    report_growth(layers, options.batch * options.length)


if __name__ == "__main__":
    main()
