"""What a run has found so far. The first rank writes it to the run folder after every stage."""

import csv
import io
import json
import math
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from pgolf import ranks
from pgolf.files import write_atomically
from pgolf.progress import log
from pgolf.quant.artifact import CAP, within_cap
from pgolf.report.layout import CURVES, DOCUMENTS, POSITIONS, RESULT, TENSORS, VERSION, reading
from pgolf.report.loggers import Mirror
from pgolf.scoring.score import Score


class Results:
    def __init__(self, folder: Path, mirror: Mirror) -> None:
        self.folder, self.mirror = folder, mirror
        self.result: dict[str, Any] = {"version": VERSION, "finished": False, "stages": []}
        self._documents: dict[str, list] = {}
        self._positions: list[dict[str, Any]] = []
        self._curve_begun = False

    def curve(self, point: dict[str, float]) -> None:
        if ranks.rank() == 0:
            if not self._curve_begun:
                self._cut_curve(point["step"])
            with (self.folder / CURVES).open("a") as file:
                print(json.dumps(point), file=file)
        self.mirror.curve(point)

    def note(self, **figures: Any) -> None:
        self.result |= figures

    def stage(self, name: str, score: Score, seconds: float, score_seconds: float, size: int | None) -> None:
        """`seconds` covers the whole stage. A stage whose loss is not finite has diverged, and has no score."""
        diverged = not math.isfinite(score.bpb)
        figures = {"val_bpb": None if diverged else score.bpb, "val_loss": None if diverged else score.loss}
        timing = {"seconds": seconds, "score_seconds": score_seconds}
        self.result["stages"].append({"name": name, **figures, **timing, "bytes": size})
        self.note(**figures, val_targets=score.targets, val_bytes=score.bytes, val_raw_bytes=score.raw_bytes)
        self.note(partial=score.partial, diverged=diverged)
        if size is not None:
            self.note(artifact_bytes=size, over_cap=not within_cap(size))
        self._documents |= {"bytes": score.document_bytes.tolist(), f"{name}_nats": score.document_nats.tolist()}
        rows = zip(*self._documents.values(), strict=True)
        self._write_table(DOCUMENTS, [dict(zip(self._documents, row, strict=True)) for row in rows])
        self._positions += [{"stage": name, **band._asdict()} for band in score.by_position]
        self._write_table(POSITIONS, self._positions)
        log.info(f"{name}: {'diverged' if diverged else score}")
        self.save()

    def tensors(self, rows: list[dict[str, Any]]) -> None:
        self._write_table(TENSORS, rows)
        fallbacks = {row["name"]: row["fallback"] for row in rows if row.get("fallback")}
        self.note(fallbacks=fallbacks)
        for name, fallback in fallbacks.items():
            log.info(f"{name}: {fallback}")

    def finish(self) -> None:
        self.note(finished=True)
        self.save()
        if self.result["stages"]:
            log.info(stage_table(self.result))
        log.info(f"Results are in {self.folder}")

    def save(self) -> None:
        if ranks.rank() == 0:
            write_atomically(self.folder / RESULT, json.dumps(self.result, indent=2).encode() + b"\n")
        self.mirror.summary(self.result)

    def _cut_curve(self, step: float) -> None:
        """An earlier attempt may have got further than it saved, and have been killed in the middle of a line."""
        path, self._curve_begun = self.folder / CURVES, True
        if path.exists():
            with reading(path) as text:
                lines = [line for line in text.split("\n")[:-1] if json.loads(line)["step"] < step]
            write_atomically(path, "".join(line + "\n" for line in lines).encode())

    def _write_table(self, name: str, rows: list[dict[str, Any]]) -> None:
        if ranks.rank() == 0:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
            write_atomically(self.folder / name, text.getvalue().encode())


def stage_table(result: dict[str, Any]) -> str:
    table = Table("stage", box=box.MARKDOWN)
    for heading in ("bpb, partial" if result["partial"] else "bpb", "change, mBPB", "bytes", "seconds"):
        table.add_column(heading, justify="right")
    before = None
    for stage in result["stages"]:
        bpb, size = stage["val_bpb"], stage["bytes"]
        table.add_row(
            stage["name"],
            "diverged" if bpb is None else f"{bpb:.5f}",
            "" if None in (bpb, before) else f"{1000 * (bpb - before):+.2f}",
            "" if size is None else f"{size:,}",
            f"{stage['seconds']:.1f}",
        )
        before = bpb
    text = io.StringIO()
    Console(file=text, width=120, color_system=None).print(table)
    notes = [
        result["partial"] and f"Partial score: the {result['partial']}.",
        result.get("over_cap") and f"The artifact is over the cap of {CAP:,} bytes.",
        result.get("order") == "customary" and "TTT shared what it learned between lanes: customary order, not strict.",
    ]
    return "\n".join(["", text.getvalue().strip(), *(note for note in notes if note), ""])
