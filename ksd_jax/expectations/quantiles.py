"""Quantiles, from a distribution function that a Stein control variate corrects.

Under a standard normal, 1{u <= c} - Phi(c) = g'(u) - u g(u) for a known g. With the target's own score in place of -u,
the right side has mean zero under the target, and it cancels nearly all of the indicator's noise, in the tails too.

Reference: Stein (1972), for g; Woodruff (1952), for the error of a quantile from that of its level.
"""

import numpy as np
from scipy import special

from ksd_jax.expectations.chains import Chains
from ksd_jax.expectations.means import corrected, dominance, marginal_scores
from ksd_jax.target.controls import linear_controls

FEWEST_BEYOND = 5  # The number of draws beyond a quantile that its standard error needs.
_FEW_DRAWS = 8.0  # As for means, but lower: the residuals of an indicator are bounded, so unseen draws add less.
_FEWEST_FITTED = 16  # With fewer draws beyond a cut, a fit must cut the variance by `_FIT_GAIN` to be used.
_FIT_GAIN = 2.0
_TIES = 50  # More equal values than this indicate an atom, and not just rejected proposals.
_SPAN = 3.0  # The density at a quantile is estimated over this many standard errors of its level each way.


def _at(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Interpolate one quantile in each sorted row, at that row's level."""
    place = np.clip(levels * ordered.shape[1] - 0.5, 0, ordered.shape[1] - 1.000001)
    low, high = (ordered[np.arange(len(ordered)), place.astype(int) + k] for k in range(2))
    return low + place % 1 * (high - low)


class _Distribution:
    """The distribution function of each column, in the probit scale."""

    def __init__(self, chains: Chains, values: np.ndarray) -> None:
        self.chains, self.columns = chains, np.ascontiguousarray(values.T)
        self.ordered = np.sort(self.columns, axis=1)
        if chains.scores is not None:
            axes, signs = chains.nearest(values)
            self.u, self.t = (signs[:, None] * part for part in marginal_scores(chains, axes))
            self.u_ordered = np.sort(self.u, axis=1)
            # Mills' ratios, each used only on the side where it is bounded.
            self.ratios = [(np.pi / 2) ** 0.5 * special.erfcx(np.maximum(s * self.u, -8) / 2**0.5) for s in (-1, 1)]

    def __call__(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimate the true level, as a probit, of each empirical quantile at `levels`, and its standard error."""
        below, factors = (self.columns <= _at(self.ordered, levels)[:, None]).astype(float), np.ones(len(levels))
        plain = below.mean(axis=1)
        if self.chains.scores is not None:
            cut = _at(self.u_ordered, levels)[:, None]
            inside, mass = self.u <= cut, special.ndtr(cut)
            g = np.where(inside, self.ratios[0] * (1 - mass), self.ratios[1] * mass)
            controls = np.stack([(self.t + self.u) * g + inside - mass, *linear_controls(self.u, self.t)], axis=1)
            residuals, own = (part[:, 0] for part in corrected(self.chains, below[:, None], controls, _FEW_DRAWS))
            # A few draws beyond the cut cannot fix a regression, so a coefficient of 1 is tried too.
            unfitted = below - controls[:, 0]
            is_sparse = np.minimum(plain, 1 - plain) * below.shape[1] < _FEWEST_FITTED
            use = is_sparse & (unfitted.var(axis=1) < _FIT_GAIN * residuals.var(axis=1))
            residuals = np.where(use[:, None], unfitted, residuals)
            own = np.where(use, 1 + _FEW_DRAWS * dominance(unfitted), own)
            better = residuals.var(axis=1) < below.var(axis=1)
            below, factors = np.where(better[:, None], residuals, below), np.where(better, own, 1)
        mean = np.clip(below.mean(axis=1), plain / 4 + 1e-12, 1 - (1 - plain) / 4 - 1e-12)
        probit = special.ndtri(mean)
        return probit, self.chains.stderr(below.T) * np.sqrt(factors * 2 * np.pi) * np.exp(probit**2 / 2)


def controlled(chains: Chains, values: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles of each column of (N, p) values, and their standard errors, each as (levels, p)."""
    law, (count, width), found = _Distribution(chains, values), values.shape, []
    for level in levels:
        aim = special.ndtri(level)
        reach = _SPAN * np.sqrt(level * (1 - level) / count * 2 * np.pi) * np.exp(aim**2 / 2)
        ends = special.ndtr(aim + np.outer([-reach, reach], np.ones(width)))
        (low, high), (first, last) = (law(end)[0] for end in ends), (_at(law.ordered, end) for end in ends)
        slope = (last - first) / np.clip(high - low, reach / 2, 3 * reach)
        # Interpolate linearly to the quantile, then evaluate once more there to remove the error of the interpolation.
        guess = first + slope * (aim - low)
        nearby = np.clip(np.mean(law.columns <= guess[:, None], axis=1), 2 / count, 1 - 2 / count)
        probit, error = law(nearby)
        step = np.clip(aim - probit, -reach, reach)
        value, error = _at(law.ordered, nearby) + slope * step, slope * np.hypot(error, step / 10)
        # At an atom there is no density, so use the plain empirical quantile.
        plain = law.ordered[:, int(level * count)]
        has_atom = np.max([np.sum(law.columns == cut[:, None], axis=1) for cut in (first, plain, last)], axis=0) > _TIES
        error = np.where(has_atom, (last - first) / (2 * _SPAN), error)
        found.append((np.where(has_atom, plain, value), chains.floored(error, values)))
    return tuple(np.array(found).swapaxes(0, 1))
