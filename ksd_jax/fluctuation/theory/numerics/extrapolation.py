"""Stiff time steps of high order, by extrapolating a first-order scheme to step size zero.

Reference: Hairer and Wanner (1996), Solving Ordinary Differential Equations II, section IV.9.
"""

from collections.abc import Callable

import numpy as np

State = tuple[np.ndarray, ...]


def extrapolate(
    substeps: Callable[[int], State], distance: Callable[[State, State], float], accuracy: float
) -> tuple[State | None, float]:
    """Combine one step taken in 1, 2, 3, ... parts, until two orders are within `accuracy`.

    Returns the new state, or None if the step was too long, and the factor by which to change it.
    """
    highest, error = int(np.clip(1 - 0.75 * np.log10(accuracy), 4, 7)), np.inf
    row: list[State] = []
    for count in range(1, highest + 1):
        above, row = row, [substeps(count)]
        for lag, coarse in enumerate(above, 1):
            row.append(tuple(a + (a - b) * (count - lag) / lag for a, b in zip(row[-1], coarse, strict=True)))
        if above and (error := distance(row[-1], row[-2]) / accuracy) <= 1:
            room = 0.85 * (error + 1e-9) ** (-1 / count)
            return row[-1], min(4.0, room if count == highest else 2 * room)  # a higher order affords a longer step
    return None, max(0.1, 0.8 * error ** (-1 / highest)) if np.isfinite(error) else 0.1
