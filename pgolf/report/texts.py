"""Which runs were scored on the same text, whatever their tokenizers."""

from collections.abc import Sequence

import numpy as np

from pgolf.errors import require
from pgolf.runs.layout import DOCUMENTS
from pgolf.runs.reading import Run

_MISCOUNTED = 0.002  # the share of bytes by which two counts of one text may differ, as a CaseOps sidecar's does
_TELLING_SIZES = 5  # fewer different sizes of documents could agree by chance, or because both texts were cut evenly


def group_by_text(runs: Sequence[Run]) -> list[list[Run]]:
    """In the order given. Runs without a score go with the others if there is only one text, and else apart."""
    groups: list[list[Run]] = []
    for run in (run for run in runs if run.result.stages):
        if group := next((group for group in groups if any(_same_text(run, other) for other in group)), None):
            group.append(run)
        else:
            groups.append([run])
    if len(groups) == 1:
        return [list(runs)]
    unscored = [run for run in runs if not run.result.stages]
    return [*groups, unscored] if unscored else groups


def document_sizes(runs: Sequence[Run]) -> np.ndarray:
    """In bytes, as the first of these runs on one text counted them."""
    firsts: dict[str | None, Run] = {}
    for run in (run for run in runs if run.documents):
        first = firsts.setdefault(run.result.val_fingerprint, run)
        require(
            np.array_equal(first.documents["bytes"], run.documents["bytes"]),
            f"{first.folder / DOCUMENTS} and {run.folder / DOCUMENTS} list the same text's documents differently; "
            "were the rows of one sorted?",
        )
    return next((run.documents["bytes"] for run in firsts.values()), np.empty(0))


def final_nats(run: Run, sizes: np.ndarray) -> np.ndarray:
    """By document, scaled so that over `sizes` they give the run's own bits per byte."""
    assert run.final
    return run.documents[run.final.name] * (sizes.sum() / run.documents["bytes"].sum())


def _same_text(run: Run, other: Run) -> bool:
    if run.result.val_fingerprint == other.result.val_fingerprint:
        return True
    if not (run.documents and other.documents):
        return False
    sizes, other_sizes = run.documents["bytes"], other.documents["bytes"]
    if run.result.val_text and other.result.val_text:
        same_sample = run.result.val_text == other.result.val_text and len(sizes) == len(other_sizes)
        return same_sample and abs(sizes - other_sizes).sum() <= _MISCOUNTED * sizes.sum()
    # The first release recorded nothing of the text but its documents' sizes.
    return np.array_equal(sizes, other_sizes) and len(np.unique(sizes)) >= _TELLING_SIZES
