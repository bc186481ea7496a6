"""The scales and the separated modes of a target, estimated from draws and their scores.

The default kernel (`kernel=None`) adapts to them. They are computed on the host in float64, from a few thousand rows at
most.
"""

from typing import NamedTuple

import numpy as np

from ksd_jax.target import whitening
from ksd_jax.target.whitening import Frame

_MOST_ROWS = 4096
_MEDIAN_ROWS = 511  # These place the median within a twentieth of a standard deviation.
_MAX_MODES = 64
_SMALLEST_MODE = 0.005  # The smallest mode that is detected, as a share of the draws.
_VALLEY_DEPTH = 0.5  # The least depth of a valley between modes, in log-density integrated from the scores.
_VALLEY_SPARSITY = 2.0  # The least factor by which the draws must be sparser in a valley than on both its sides.
_DIRECTIONS = 16
_MOST_ELONGATED = 1e6  # A larger ratio of stretches means that the draws lie in a subspace.


def _take(rows: np.ndarray, points: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows of both arrays. `take` is several times faster than indexing."""
    return points.take(rows, axis=0), scores.take(rows, axis=0)


def whiten(points: np.ndarray, scores: np.ndarray, diagonal: bool = False) -> Frame:
    """The frame in which points and scores have the same covariance. It is diagonal if the points are too few."""
    count, dim = points.shape
    flat, varies = (scores == scores[0]).all(axis=0), (points != points[0]).any(axis=0)
    dense = not diagonal and not flat.any() and varies.all() and count > 2 * dim > 2
    frame = whitening.fit(points, scores, dim * dense)
    if dense and frame.stretches.max() > _MOST_ELONGATED * frame.stretches.min():
        return whitening.fit(points, scores, 0)
    return frame._replace(scale=np.where(flat & varies, points.std(axis=0), frame.scale)) if flat.any() else frame


def inward_scores(points: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The inner product of each score with (median - x). It has no units, and its mean under the target is d."""
    return np.einsum("ij,ij->i", np.median(points[subsample(len(points), _MEDIAN_ROWS)], axis=0) - points, scores)


def is_typical(points: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A mask that is false for burn-in: rows whose `inward_scores` are far larger than the target would give.

    Narrow modes and funnels give large values of both signs, and burn-in only positive ones. So the threshold rises
    with the most negative values.
    """
    inward = inward_scores(points, scores)
    low, middle, high = np.quantile(inward, [0.001, 0.5, 0.95])
    typical = inward <= max(middle, 2 * points.shape[1] + 20 + 4 * max(-low, 0))
    # There is so much burn-in that it has moved the median, so repeat the test on the rows that passed.
    if high > 10 * middle and 32 <= typical.sum() < 0.9 * len(points):
        typical[typical] = is_typical(points[typical], scores[typical])
    return typical


def typical_rows(points: np.ndarray, scores: np.ndarray, modes: np.ndarray) -> list[np.ndarray]:
    """For each mode, the indices of its rows that are not burn-in."""
    members = (np.flatnonzero(modes == mode) for mode in range(modes.max() + 1))
    return [rows[is_typical(*_take(rows, points, scores))] for rows in members]


def subsample(count: int, limit: int = _MOST_ROWS) -> np.ndarray:
    """The indices of at most `limit` rows, drawn at random with a fixed seed."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, limit, replace=False))


def _valley(position: np.ndarray, slope: np.ndarray, window: int) -> tuple[float, float]:
    """The sparsity and the position of the clearest valley of a marginal density. The sparsity is 0 if there is none.

    In a valley the draws must be sparse, and the log-density, integrated from the scores, must rise on both sides. The
    second condition rules out the gaps that a slowly mixing chain or its burn-in leaves.
    """
    order = np.argsort(position)[window // 2 : len(position) - window // 2]
    position, slope = position[order], slope[order]
    height = np.cumsum(np.r_[0, np.diff(position) * (slope[1:] + slope[:-1]) / 2])
    from_left = np.maximum.accumulate(height) - height
    from_right = np.maximum.accumulate(height[::-1])[::-1] - height
    # Entry i is for the gap between rows i and i + 1.
    deep = np.minimum(from_left[:-1], from_right[1:]) > _VALLEY_DEPTH
    if not deep.any():
        return 0.0, 0.0

    widths = position[window:] - position[:-window]
    beside = np.maximum(np.minimum.accumulate(widths), np.minimum.accumulate(widths[::-1])[::-1])
    gaps = np.lib.stride_tricks.sliding_window_view(np.where(deep, np.diff(position), 0), window)
    sparsity = np.divide(widths, beside, out=np.zeros_like(widths), where=(beside > 0) & gaps.any(axis=1))
    best = np.argmax(sparsity)
    gap = best + np.argmax(gaps[best])
    return sparsity[best], (position[gap] + position[gap + 1]) / 2


class _Cut(NamedTuple):
    """A hyperplane that splits a mode. Its rows with normal . x > offset become a new mode."""

    mode: int
    normal: np.ndarray
    offset: float


def _cut(points: np.ndarray, scores: np.ndarray, window: int) -> tuple[np.ndarray, float] | None:
    """A hyperplane through a valley, sought among the least Gaussian directions."""
    frame = whiten(points, scores)
    z, s = frame.whiten(points), frame.whiten_scores(scores)
    leading = (
        np.linalg.eigh(z.T @ z)[1][:, :-4:-1].T
        if len(frame.stretches)
        else np.eye(z.shape[1])[np.argsort(-z.var(axis=0))[:3]]
    )
    z, s = z @ leading.T, s @ leading.T
    mixtures = np.random.default_rng(0).standard_normal((_DIRECTIONS * (len(leading) > 1), len(leading)))
    directions = np.vstack([np.eye(len(leading)), mixtures / np.linalg.norm(mixtures, axis=1, keepdims=True)])
    valleys = [_valley(z @ v, s @ v, window) for v in directions]
    best = int(np.argmax([sparsity for sparsity, _ in valleys]))
    if valleys[best][0] < _VALLEY_SPARSITY:
        return None
    normal = frame.stretch(directions[best] @ leading, -1) / frame.scale
    return normal, valleys[best][1] + normal @ frame.centre


class TargetShape(NamedTuple):
    """A frame that whitens the modes on average, the hyperplanes between the modes, and their shares of the draws."""

    frame: Frame
    cuts: list[_Cut]
    shares: np.ndarray

    def modes(self, points: np.ndarray) -> np.ndarray:
        """The mode of each row."""
        return _label(self.cuts, points)


def _label(cuts: list[_Cut], points: np.ndarray) -> np.ndarray:
    labels = np.zeros(len(points), np.int8)
    for new, cut in enumerate(cuts, start=1):
        labels[(labels == cut.mode) & (points @ cut.normal > cut.offset)] = new
    return labels


def _find_cuts(points: np.ndarray, scores: np.ndarray) -> list[_Cut]:
    as_bytes = np.ascontiguousarray(points).view(f"V{points[0].nbytes}").ravel()
    distinct = np.unique(as_bytes, return_index=True)[1]  # Rejected proposals repeat rows.
    points, scores = _take(distinct, points, scores)
    window = max(4, round(_SMALLEST_MODE * len(points) / 2))
    cuts: list[_Cut] = []
    mode = 0
    while mode <= len(cuts) < _MAX_MODES - 1:
        rows = np.flatnonzero(_label(cuts, points) == mode)
        rows = rows[is_typical(*_take(rows, points, scores))]
        plane = _cut(*_take(rows, points, scores), window) if len(rows) >= 6 * window else None
        if plane is None:
            mode += 1
        else:
            cuts.append(_Cut(mode, *plane))
    return cuts


def estimate_shape(points: np.ndarray, scores: np.ndarray) -> TargetShape:
    """Find the separated modes, and a frame that whitens the draws within them. Burn-in is left out of both."""
    rows = subsample(len(points))
    x, s = (array.astype(np.float64) for array in _take(rows, points, scores))
    cuts = _find_cuts(x, s)
    members = typical_rows(x, s, _label(cuts, x))
    kept = np.concatenate(members)
    frame = whiten(
        np.vstack([own - own.mean(axis=0) for own in (x.take(rows, 0) for rows in members)]), s.take(kept, 0)
    )
    frame = frame._replace(centre=x.take(kept, 0).mean(axis=0))
    if not cuts:
        return TargetShape(frame, cuts, np.ones(1))
    counts = np.array([len(rows) for rows in typical_rows(points, scores, _label(cuts, points))])
    return TargetShape(frame, cuts, counts / counts.sum())
