"""The result of `sample` and of the descent methods, and the error that they raise when they fail."""

import enum
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ksd_jax.core.inputs import flatten_on_host
from ksd_jax.core.pytree import Module, PyTree, static
from ksd_jax.runs import storage

LEVELS = {"5%": 0.05, "50%": 0.5, "95%": 0.95}


@storage.storable
class Status(enum.IntEnum):
    """Why a run stopped. Convergence of an optimiser does not imply that its particles are a good sample.

    Attributes:
        RUNNING: The run has not finished.
        CONVERGED: The run met its stopping criterion.
        STALLED: No step lowers the loss, because of rounding error or a kink in the log-density.
        STEP_LIMIT: The run took `max_steps` steps.
        NON_FINITE: The next step was not finite, and the particles are the last finite ones.
        INTERRUPTED: The run was stopped by Ctrl-C.
        REFUSED: The particles failed verification, and are not a sample of the target.
        TIME_LIMIT: The run reached `max_seconds` before its usual accuracy.
    """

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
        """A sentence that explains the status."""
        return {
            Status.RUNNING: "The run has not finished.",
            Status.CONVERGED: "The run met its stopping criterion.",
            Status.STALLED: "No step lowers the loss: rounding error dominates, or the log-density has a kink.",
            Status.STEP_LIMIT: "The run used all its steps. Raise max_steps to go further.",
            Status.NON_FINITE: "The next step was not finite. These are the last finite particles.",
            Status.INTERRUPTED: "The run was interrupted. These are the particles at that moment.",
            Status.REFUSED: "These particles failed verification, and are not a sample of the target.",
            Status.TIME_LIMIT: "The time limit passed before the run reached its usual accuracy. Raise max_seconds.",
        }[self]


class Summary(dict[str, dict[str, float]]):
    """Statistics by parameter, as in `summary["beta[0]"]["mean"]`.

    It prints as a table, with standard errors in brackets.
    """

    @classmethod
    def of(cls, names: Sequence[str], headings: Sequence[str], columns: Sequence[np.ndarray]) -> "Summary":
        rows = (dict(zip(headings, row, strict=True)) for row in np.transpose(columns).tolist())
        return cls(zip(names, rows, strict=True))

    def __repr__(self) -> str:
        headings = [heading for heading in next(iter(self.values())) if not heading.endswith("_stderr")]
        table = [["", *headings], *([name, *(_cell(row, h) for h in headings)] for name, row in self.items())]
        first, *rest = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(name.ljust(first) + "".join(map(str.rjust, cells, np.add(rest, 3))) for name, *cells in table)


def _cell(row: dict[str, float], heading: str) -> str:
    if heading in ("r_hat", "ess"):
        return f"{row[heading]:.{3 * (heading == 'r_hat')}f}"
    # Show enough digits to resolve the standard deviation, however far the mean is from zero.
    ratio = abs(row[heading]) / row["sd"] if row["sd"] > 0 else 1
    text = f"{row[heading]:#.{int(np.clip(3 + np.log10(max(ratio, 1)), 4, 15))}g}"
    return text + (f" ({row[heading + '_stderr']:.1g})" if heading + "_stderr" in row else "")


@storage.storable
class Result(Module):
    """The particles of a run, with a record of how the run went.

    Attributes:
        particles: In the structure of the user's position, with a leading axis of length N.
        ksd: The discrepancy of these particles, under the method's own kernel. To read it, use `relative_error`.
        status: Why the run stopped.
        history: The loss at the start and after each step.
        trajectory: The particles at the start and after each step, along a leading axis, if they were requested.
        diagnostics: Further figures that the method reports, by name.
        relative_error: The discrepancy divided by that of as many independent draws from the target, in the root mean
            square. It has no units and means the same for every method: 1 is plain Monte Carlo, and 0.1 is as good as
            100 times as many draws. That holds for the smooth functions that the kernel measures; others gain less.
            It is None for a partial result, and for a target with an undeclared boundary, where the KSD is not valid.
    """

    particles: PyTree
    ksd: jax.Array | np.floating
    status: Status = static()
    history: jax.Array | np.ndarray
    trajectory: PyTree = None
    diagnostics: Mapping[str, float | int | bool] | None = None
    relative_error: jax.Array | np.floating | None = None

    @property
    def num_steps(self) -> int:
        """The number of steps that the optimiser took."""
        return max(len(self.history) - 1, 0)

    def summary(self) -> Summary:
        """The mean, the standard deviation and three quantiles of each parameter."""
        points, layout = flatten_on_host(self.particles)
        columns = [points.mean(0), points.std(0), *np.quantile(points, list(LEVELS.values()), axis=0)]
        return Summary.of(layout.names, ("mean", "sd", *LEVELS), columns)

    def save(self, path: storage.PathLike) -> None:
        """Write this result to an npz file, which `ksd_jax.load` reads."""
        storage.save(path, self)

    def __repr__(self) -> str:
        if not isinstance(self.ksd, jax.Array | np.generic) or isinstance(self.ksd, jax.core.Tracer):
            return f"Result(particles={self.particles!r}, ksd={self.ksd!r}, status={self.status})"
        count, dim = flatten_on_host(self.particles)[0].shape
        outcome = f"{self.status} after {self.num_steps} steps"
        error = f"ksd={self.ksd:.3g}" if self.relative_error is None else f"relative_error={self.relative_error:.2g}"
        return f"{type(self).__name__}({count} particles of dimension {dim}, {error}, {outcome})"


class SamplingError(RuntimeError):
    """The run did not produce a reliable sample. The message names the cause, and `result` is the partial result."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result
