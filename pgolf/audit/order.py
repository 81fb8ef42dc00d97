"""The order in which a scorer declares that it reads and scores the text."""

from itertools import chain

import numpy as np

from pgolf.audit.subject import Subject
from pgolf.scoring.contexts import Window


class Order:
    """A turn is a window's place in that order."""

    def __init__(self, subject: Subject, chunks: list[list[Window]]) -> None:
        self.chunks = [list(chunk) for chunk in chunks]  # as declared: a plug-in can still change its own
        self.first_turns = np.cumsum([0, *map(len, chunks)])
        self.scored = np.empty(subject.targets, np.int32)  # the turn of each target
        self.read = np.empty(subject.targets + 1, np.int32)  # the first turn that sees each token
        for turn, window in zip(range(self.first_turns[-1] - 1, -1, -1), reversed(list(chain(*chunks))), strict=True):
            self.scored[window.first : window.end] = turn
            self.read[window.start : window.end + 1] = turn
        self.read_early = self.read[1:] < self.scored  # a lane warms on text that another lane scores later
        self.can_cut = ~self.read_early & (subject.text.tokens[1:] != subject.bos)

    def chunk_of(self, position: int) -> int:
        return int(np.searchsorted(self.first_turns, self.scored[position], "right")) - 1

    def within(self, first: int, end: int) -> np.ndarray:
        """The mask of the targets of these chunks."""
        low, high = self.first_turns.take([first, end], mode="clip")
        return (low <= self.scored) & (self.scored < high)

    def up_to(self, position: int) -> np.ndarray:
        """The mask of the targets that are scored no later than this one."""
        earlier = self.scored < self.scored[position]
        earlier[: position + 1] |= self.scored[: position + 1] == self.scored[position]
        return earlier

    def unseen(self, position: int) -> np.ndarray:
        """The mask of the tokens that have not been read when this target is due."""
        later = self.read > self.scored[position]
        later[position + 1 :] |= self.read[position + 1 :] == self.scored[position]
        return later

    def best(self, merit: np.ndarray) -> list[int]:
        """The last target of the greatest merit at which the text can be cut, if it can be cut anywhere."""
        if not self.can_cut.any():
            return []
        return [int(np.flatnonzero(self.can_cut & (merit == merit[self.can_cut].max()))[-1])]

    def overtaken(self) -> np.ndarray:
        """The targets that are scored after some later text."""
        return np.flatnonzero(np.minimum.accumulate(self.scored[::-1])[::-1] < self.scored)
