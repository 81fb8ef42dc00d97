"""Labels for crowded points: each goes to the nearest place where it covers nothing."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

_DISTANCES = 7, 14, 24, 36, 50, 66, 84, 104  # typographic points
_ANGLES = 0, 180, 30, -30, 150, -150, 60, -60, 120, -120, 90, -90  # degrees, the most readable first
_MARKER, _MARGIN = 4.5, 1.2  # typographic points kept free around a marker's centre, and around a label
_LEADER = {"arrowstyle": "-", "color": "0.5", "linewidth": 0.6, "shrinkA": 1, "shrinkB": _MARKER}


def label_points(axes: Axes, labels: Sequence[tuple[str, tuple[float, float]]]) -> None:
    """The layout of `axes` must be final. What is drawn on it already is avoided."""
    scale = axes.figure.dpi / 72  # pixels in a typographic point
    drawn = [(line, line.get_transform().transform_path(line.get_path())) for line in axes.lines]
    curves = [path for line, path in drawn if line.get_linestyle() != "None"]
    markers = [np.asarray(path.vertices) for line, path in drawn if line.get_marker() != "None"]
    taken = [Bbox([centre, centre]).padded(_MARKER * scale) for centre in np.concatenate(markers)]
    taken += [text.get_window_extent() for text in axes.texts]
    leaders: list[Bbox] = []

    def crowding(label: tuple[str, tuple[float, float]]) -> int:
        centre = axes.transData.transform(label[1])
        return Bbox([centre, centre]).padded(30 * scale).count_overlaps(taken)

    def cost(box: Bbox, leader: list[Bbox]) -> float:
        outside = not all(axes.bbox.contains(*corner) for corner in box.get_points())
        crossed = sum(curve.intersects_bbox(box, filled=False) for curve in curves) + (box.count_overlaps(leaders) > 0)
        struck = sum(piece.count_overlaps(taken) for piece in leader) > 0
        return 100 * outside + 10 * box.count_overlaps(taken) + crossed + struck

    for name, point in sorted(labels, key=crowding, reverse=True):
        text = axes.annotate(name, point, (0, 0), textcoords="offset points", fontsize=8.5)
        size, centre = text.get_window_extent().size, axes.transData.transform(point)
        places = []
        for offset, anchor in _places():
            corner = centre + scale * offset - anchor * size
            box = Bbox([corner, corner + size]).padded(_MARGIN * scale)
            length = math.hypot(*offset)
            dots = [centre + scale * offset * along / length for along in range(_DISTANCES[0], int(length), 3)]
            leader = [Bbox([dot, dot + 1]) for dot in dots]
            places.append((cost(box, leader), offset, anchor, box, leader))
            if not places[-1][0]:
                break
        _, offset, anchor, box, leader = min(places, key=lambda place: place[0])
        text.set(position=offset, ha=("left", "center", "right")[int(2 * anchor[0])])
        text.set(va=("bottom", "center", "top")[int(2 * anchor[1])])
        if leader:
            axes.annotate("", point, tuple(offset), textcoords="offset points", arrowprops=_LEADER)
        taken.append(box)
        leaders += leader


def _places() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Offsets from the point, and the spot of the label that lies there, as shares of its width and height."""
    for distance in _DISTANCES:
        for angle in np.radians(_ANGLES):
            direction = np.array([math.cos(angle), math.sin(angle)])
            across = -np.sign(direction[0].round(6)) / 2 + 0.5
            yield distance * direction, np.array([across, 0.5 if across != 0.5 else float(direction[1] < 0)])
