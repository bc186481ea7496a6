"""The loss that the polish minimises: a squared KSD, in the coordinates in which the chains moved.

The Stein kernel is a sum of three kernels. Each is used only in dimensions where N particles can minimise it without
concentrating on a thin shell:

- an additive kernel of Fourier features of each coordinate, which costs O(N d) and fits the marginals in any dimension;
- the linear kernel, which fits the covariance, while d is well below N;
- an IMQ kernel with two length scales, which fits every smooth function, in a few dimensions.

Two penalties tie what those kernels leave undetermined to the chains' estimates: one on the moments of the observables,
and one on the distribution of the log-density.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ksd_jax.core.trigonometry import cos_sin
from ksd_jax.discrepancy.stein import stein_total
from ksd_jax.kernels import IMQ, Linear
from ksd_jax.sampling.chains.ensemble import ChainDraws, Model
from ksd_jax.sampling.chains.funnel import Funnel
from ksd_jax.sampling.chains.metric import Metric
from ksd_jax.sampling.chains.sums import Standardiser
from ksd_jax.sampling.diagnostics import MomentEstimates
from ksd_jax.sampling.select import matched
from ksd_jax.sampling.settings import SETTINGS
from ksd_jax.target.whitening import Frame, thinned

# The quantile levels at which the distribution of the log-density is matched.
_LEVELS = np.array([0.02, 0.08, 0.25, 0.5, 0.75, 0.92, 0.98])


class _TwoScales(IMQ):
    """The mean of two IMQ kernels. The wide one fits the moments, and the narrow one the quantiles."""

    def profile(self, u: Array) -> Array:
        return (super().profile(u) + super().profile(7 * u)) / 2


def _harmonics(u: Array) -> Iterator[tuple[float, Array, Array]]:
    """The frequency, the cosine and the sine of each harmonic."""
    first = cos, sin = cos_sin(u * (SETTINGS.polish_frequency / (2 * np.pi)))
    first = cos, sin = lax.optimization_barrier(first)
    for order in range(1, 1 + SETTINGS.polish_harmonics):
        yield order * SETTINGS.polish_frequency, cos, sin
        cos, sin = cos * first[0] - sin * first[1], sin * first[0] + cos * first[1]


def _additive(u: Array, t: Array, slopes: Array) -> Array:
    """The squared KSD of the additive kernel.

    It is a weighted sum of the squared means of t g(u) + g'(u), over each coordinate u with its score t, and over the
    functions g in 1, u and the harmonics. The gradient is written out, because reverse mode would store every term.
    """
    given, (u, t, slopes) = (u, t), (lax.stop_gradient(array).astype(jnp.float32) for array in (u, t, slopes))
    harmonics, terms, weights = list(_harmonics(u)), [t, t * u + 1], [slopes**-2, slopes**-2 / 2]
    for w, cos, sin in harmonics:
        terms += [t * cos - w * sin, t * sin + w * cos]
        weights += [1 / ((slopes**2 + w**2) * (1 + w**2) ** SETTINGS.polish_decay)] * 2
    means = jnp.stack([_mean(term) for term in terms])
    gains = (2 / len(u) * means * jnp.stack(weights))[:, None]
    by_t, by_u = gains[0] + gains[1] * u, gains[1] * t
    for (w, cos, sin), a, b in zip(harmonics, gains[2::2], gains[3::2], strict=True):
        g = a * cos + b * sin
        by_t, by_u = by_t + g, by_u + w * t * (b * cos - a * sin) - w**2 * g
    value = (len(u) / 2 * jnp.sum(gains[:, 0] * means)).astype(given[0].dtype)
    return value + sum(
        jnp.vdot(by.astype(x.dtype), x - lax.stop_gradient(x)) for by, x in zip((by_u, by_t), given, strict=True)
    )


class PolishObjective(NamedTuple):
    """The loss as a function of the whitened particles z. `metric` holds a single frame."""

    model: Model
    metric: Metric
    widths: Any  # The robust sd of each coordinate of y, in units of the frame's sd.
    slopes: Any  # The root mean square of each coordinate's preconditioned score, in units of those widths.
    units: Standardiser
    moments: MomentEstimates
    weights: Any  # The weight of each observable in the penalty on the moments.
    cuts: Any  # Quantiles of the standardised log-density.
    shares: Any  # The chains' mean of a smooth indicator of being below each of those quantiles.

    def _marginals(self, z: Array, scores: Array) -> Array:
        metric, modes = self.metric, jnp.zeros(2 * len(z), jnp.int32)
        both = metric.stretch(modes, jnp.concatenate([z, scores]), 1) * metric.scales / metric.sds
        u, t = both[: len(z)] / self.widths[None], both[len(z) :] * self.widths[None]
        return _additive(u, t, self.slopes)

    def _joint(self, z: Array, scores: Array) -> Array:
        count, dim = z.shape
        weights, total = jnp.full(count, 1 / count, z.dtype), jnp.zeros((), z.dtype)
        if dim <= SETTINGS.linear_share * count:
            total += SETTINGS.linear_weight * stein_total(Linear(), z, scores, weights)
        if dim <= SETTINGS.radial_limit:
            total += SETTINGS.radial_weight * stein_total(
                _TwoScales((2 * dim) ** 0.5), z, scores, weights, is_compact=True
            )
        return total / jnp.mean(self.slopes**2)

    def _moment_penalty(self, observed: Array) -> Array:
        observed = jnp.where(self.weights[None] > 0, observed, 0)
        errors = jnp.stack([_mean(feature) for feature in self.moments.features(observed)])
        law = _mean(_smooth_indicators(observed[:, -1], self.cuts)) - self.shares
        law = jnp.sum(law**2 / (self.shares * (1 - self.shares)))
        return jnp.sum(self.weights[None] * errors**2) + self.weights[-1] * law

    def loss(self, z: Array, scores: Array, points: Array, values: Array) -> tuple[Array, Array]:
        """The loss and the standardised observables.

        `z` and `scores` are whitened. `points` are the same particles as x, and `values` are their log-densities.
        """
        chex.assert_shape([z, scores, points], (len(values), self.model.target.layout.size))
        observed = self.units.standard(self.model.observables(points, values))
        with jax.default_matmul_precision("highest"):
            return self._marginals(z, scores) + self._joint(z, scores) + self._moment_penalty(observed), observed


@jax.custom_jvp
def _mean(rows: Array) -> Array:
    """The mean over the particles, as a matrix product, which compiles to one call where a reduction takes several."""
    return jnp.full(len(rows), 1 / len(rows), rows.dtype) @ rows


_mean.defjvps(lambda tangent, _, rows: jnp.mean(tangent, axis=0))  # The transpose of this rule stores no intermediate.


def _smooth_indicators(values: Any, cuts: Any) -> Any:
    """A smooth indicator of each standardised value being below each cut."""
    gaps = 3 * (cuts[None] - values[:, None])
    return (1 + gaps / (1 + gaps**2) ** 0.5) / 2


def scaled(
    model: Model,
    metric: Metric,
    funnel: Funnel,
    units: Standardiser,
    moments: MomentEstimates,
    pool: ChainDraws,
    size: int,
) -> PolishObjective:
    """Build the loss, with each term scaled so that `size` independent draws would give it about 1 / `size`."""
    frame, dim = metric.frame(0), pool.points.shape[1]
    some = jax.tree.map(lambda rows: thinned(rows, 384), pool)
    y, _, scores = funnel.to_mapped(*some[:3])
    widths = Standardiser.of(y).scale / frame.sds
    slopes = np.sqrt(np.mean((frame.precondition(scores) / frame.sds * widths) ** 2, axis=0)).clip(1)
    weights = SETTINGS.moment_weight * matched(moments, dim)
    if dim <= SETTINGS.quadratic_controls:
        # Here control variates can fix a moment more precisely than the Stein terms do in a short polish.
        errors = size**0.5 * moments.errors[:, :dim].max(axis=0) + 1e-12
        weights[:dim] *= np.clip((SETTINGS.polished_error / errors) ** 2, 1, SETTINGS.most_moment_gain)
    # Derived quantities that outnumber the coordinates are redundant, so their total weight is capped.
    weights[dim:] *= SETTINGS.quantity_gain * min(1, dim / (len(weights) - dim))
    # The log-density's weight grows with d. Particles concentrate on a shell only in several dimensions, and in very
    # many, a small bias on each coordinate adds up in the log-density.
    # Below five dimensions it stays constant, or the polish would narrow the log-density enough to fail verification.
    weights[-1] = SETTINGS.moment_weight * min((max(dim, 5) / SETTINGS.radial_limit) ** 2, 4 + dim**0.5 / 3)
    values = pool.observed[:, -1].astype(np.float64)
    cuts = np.quantile(values, _LEVELS)
    return PolishObjective(
        model, metric, widths, slopes, units, moments, weights, cuts, _smooth_indicators(values, cuts).mean(axis=0)
    )


def example(model: Model) -> PolishObjective:
    """A placeholder objective with the right shapes, for compiling ahead of time."""
    each, ones = np.ones(model.target.layout.size), np.ones(model.num_observables)
    moments = MomentEstimates(ones, ones, ones, np.stack([ones, ones]), np.ones(2))
    return PolishObjective(
        model,
        Metric.of([Frame.diagonal(each, each)], np.zeros(1)),
        each,
        each,
        Standardiser(ones, ones),
        moments,
        ones,
        _LEVELS,
        _LEVELS,
    )
