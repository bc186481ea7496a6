"""What `estimate` returns: one value for each run and time, and the statistics of them."""

import dataclasses

import numpy as np

from ksd_jax.runs import storage

LEAST_RUNS = 3  # the jackknife leaves one out, and a variance needs two


def group_sizes(num_runs: int, largest: int) -> np.ndarray:
    """Divide the runs into the fewest groups of at most `largest`, as evenly as possible, the larger first."""
    count = min(-(-num_runs // largest), num_runs // min(largest, LEAST_RUNS))
    return num_runs // count + (np.arange(count) < num_runs % count)


def squared_distances(products: np.ndarray, pooled: bool) -> np.ndarray:
    """From a group's inner products, an unbiased value of E||mu_N - mu||^2 for each run.

    With `pooled`, mu is the group's mean. Otherwise it is known, and has zero product with everything.
    """
    if not pooled:
        return np.diag(products)
    count = len(products)
    return (np.diag(products) - 2 * products.mean(axis=1) + products.mean()) * count / (count - 1)


@storage.storable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """E||sqrt(N)(mu_N - mu)||^2 at each of `times`, measured. Every array is NumPy float64.

    `interacting`, `independent` and their paired `difference` are means over the runs, and each has a
    `_stderr`. Without a baseline, all that needs one is NaN.

    Attributes:
        interacting_runs, independent_runs: The value of each run, of shape (runs, times).
        group_sizes: The runs were measured against the mean of their group, which is consecutive. It is
            None where mu_t is known exactly, so that the runs are independent.
        interrupted: Whether Ctrl-C cut the runs or the times short of those requested.
    """

    times: np.ndarray
    interacting_runs: np.ndarray
    independent_runs: np.ndarray
    num_particles: int
    group_sizes: np.ndarray | None
    interrupted: bool = False

    def stderr(self, values: np.ndarray) -> np.ndarray:
        """The standard error of the mean of any linear function of the runs' values, such as `difference_integrals`."""
        if self.group_sizes is None:
            return np.std(values, axis=0, ddof=1) / np.sqrt(len(values))
        sizes, groups = self.group_sizes, np.split(values, np.cumsum(self.group_sizes)[:-1])
        jackknife = sizes**2 * (sizes - 1) / (sizes - 2) ** 2  # the variance of a group's sum over that of its values
        return np.sqrt(jackknife @ np.array([group.var(axis=0) for group in groups])) / len(values)

    @property
    def num_runs(self) -> int:
        return len(self.interacting_runs)

    @property
    def difference_runs(self) -> np.ndarray:
        return self.interacting_runs - self.independent_runs

    @property
    def interacting(self) -> np.ndarray:
        return self.interacting_runs.mean(axis=0)

    @property
    def independent(self) -> np.ndarray:
        return self.independent_runs.mean(axis=0)

    @property
    def difference(self) -> np.ndarray:
        """Negative where the interaction suppresses the fluctuation, and positive where it enhances it."""
        return self.difference_runs.mean(axis=0)

    @property
    def interacting_stderr(self) -> np.ndarray:
        return self.stderr(self.interacting_runs)

    @property
    def independent_stderr(self) -> np.ndarray:
        return self.stderr(self.independent_runs)

    @property
    def difference_stderr(self) -> np.ndarray:
        return self.stderr(self.difference_runs)

    @property
    def interacting_integrals(self) -> np.ndarray:
        """The integral of each run from the first of `times` to the last, by the trapezoid rule on them."""
        return np.asarray(np.trapezoid(self.interacting_runs, self.times))

    @property
    def independent_integrals(self) -> np.ndarray:
        return np.asarray(np.trapezoid(self.independent_runs, self.times))

    @property
    def difference_integrals(self) -> np.ndarray:
        return self.interacting_integrals - self.independent_integrals

    def save(self, path: storage.PathLike) -> None:
        """Write this estimate to an npz file, which `ksd_jax.load` reads."""
        storage.save(path, self)

    def __repr__(self) -> str:
        names = ["interacting"] + ["independent", "difference"] * bool(np.isfinite(self.independent_runs).any())
        columns = [zip(getattr(self, name), getattr(self, f"{name}_stderr"), strict=True) for name in names]
        lines = [
            f"Estimate from {self.num_runs:,} runs of {self.num_particles:,} particles"
            + ", interrupted" * self.interrupted,
            f"{'time':>8}" + "".join(f"{name:>24}" for name in names),
        ]
        for time, *cells in zip(self.times, *columns, strict=True):
            lines.append(f"{time:8.4g}" + "".join(f"{f'{mean:.4g} +- {error:.2g}':>24}" for mean, error in cells))
        return "\n".join(lines)
