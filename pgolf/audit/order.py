"""The order in which a scorer declares that it reads and scores the text."""

import numpy as np

from pgolf.audit.subject import Subject
from pgolf.scoring.contexts import Window


class Order:
    """A turn is a window's place in that order."""

    def __init__(self, subject: Subject, chunks: list[list[Window]]) -> None:
        self.chunks = [list(chunk) for chunk in chunks]  # as declared: a plug-in can still change its own
        self.chunk = np.empty(subject.text.targets, np.int32)  # that of each target
        self.scored = np.empty_like(self.chunk)  # the turn of each target
        self.read = np.empty(len(subject.text.tokens), np.int32)  # the first turn that sees each token
        turns = [(chunk, window) for chunk, windows in enumerate(chunks) for window in windows]
        for turn, (chunk, window) in reversed(list(enumerate(turns))):
            self.chunk[window.first : window.end] = chunk
            self.scored[window.first : window.end] = turn
            self.read[window.start : window.end + 1] = turn
        self.read_early = self.read[1:] < self.scored  # a lane warms on text that another lane scores later
        self.can_cut = ~self.read_early & (subject.text.tokens[1:] != subject.bos)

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
