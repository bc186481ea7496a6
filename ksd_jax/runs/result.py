"""What `sample` and the descents return, and the error that they raise in its place."""

import enum
from collections.abc import Mapping

import jax
import numpy as np

from ksd_jax.core.inputs import flatten_on_host
from ksd_jax.core.pytree import Module, PyTree, static
from ksd_jax.runs import storage


@storage.storable
class Status(enum.IntEnum):
    """Why a run stopped. That an optimiser converged is no claim about the quality of its sample."""

    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    STEP_LIMIT = 3
    NON_FINITE = 4
    INTERRUPTED = 5
    REFUSED = 6
    TIME_LIMIT = 7

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def message(self) -> str:
        return {
            Status.RUNNING: "The run has not finished.",
            Status.CONVERGED: "The run met its stopping criterion.",
            Status.STALLED: "No step makes progress: the precision is spent, or the log-density has a kink.",
            Status.STEP_LIMIT: "The run used all its steps. Raise max_steps to go further.",
            Status.NON_FINITE: "The next step was not finite. These are the last finite particles.",
            Status.INTERRUPTED: "The run was interrupted. These are the particles at that moment.",
            Status.REFUSED: "These particles failed verification, and are not a sample of the target.",
            Status.TIME_LIMIT: "The run used all its time, short of its usual precision. Raise max_seconds.",
        }[self]


class Summary(dict[str, dict[str, float]]):
    """Statistics by parameter, as in `summary["beta[0]"]["mean"]`. It prints as a table."""

    def __repr__(self) -> str:
        width = max(map(len, self))
        lines = [" " * width + "".join(f"{column:>12}" for column in next(iter(self.values())))]
        for name, row in self.items():
            # Enough digits to resolve the spread, however far the mean is from zero.
            ratio = abs(row["mean"]) / row["sd"] if row["sd"] > 0 else 1
            digits = int(np.clip(3 + np.log10(max(ratio, 1)), 4, 15))
            cells = (f" {value:#11.{4 if column == 'sd' else digits}g}" for column, value in row.items())
            lines.append(f"{name:<{width}}" + "".join(cells))
        return "\n".join(lines)


@storage.storable
class Result(Module):
    """Particles, and how they came about.

    Attributes:
        particles: In the structure of the user's position, with a leading axis of length N.
        ksd: The discrepancy of these particles.
        status: Why the run stopped.
        history: The loss at the start and after each step.
        trajectory: The particles at the same moments, with a leading axis over them, if requested.
        diagnostics: Further figures that the method reports, by name.
    """

    particles: PyTree
    ksd: jax.Array | np.floating
    status: Status = static()
    history: jax.Array | np.ndarray
    trajectory: PyTree = None
    diagnostics: Mapping[str, float | int | bool] | None = None

    @property
    def num_steps(self) -> int:
        return max(len(self.history) - 1, 0)

    def summary(self) -> Summary:
        """The mean, the standard deviation and three quantiles of each parameter."""
        points, layout = flatten_on_host(self.particles)
        columns = [points.mean(0), points.std(0), *np.quantile(points, [0.05, 0.5, 0.95], axis=0)]
        headings = ("mean", "sd", "5%", "50%", "95%")
        rows = (dict(zip(headings, row, strict=True)) for row in np.transpose(columns).tolist())
        return Summary(zip(layout.names, rows, strict=True))

    def save(self, path: storage.PathLike) -> None:
        """Write this result to an npz file, which `ksd_jax.load` reads."""
        storage.save(path, self)

    def __repr__(self) -> str:
        if not isinstance(self.ksd, jax.Array | np.generic) or isinstance(self.ksd, jax.core.Tracer):
            return f"Result(particles={self.particles!r}, ksd={self.ksd!r}, status={self.status})"
        count, dim = flatten_on_host(self.particles)[0].shape
        outcome = f"{self.status} after {self.num_steps} steps"
        return f"Result({count} particles of dimension {dim}, ksd={self.ksd:.3g}, {outcome})"


class SamplingError(RuntimeError):
    """No trustworthy answer was reached. The message names the cause; `result` is the partial result."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result
