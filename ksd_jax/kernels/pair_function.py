"""The interface between kernels and the sums in `pairwise`. Users do not need to implement it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from ksd_jax.core.pytree import Module, PyTree, Scalar
from ksd_jax.kernels.factored import Factored


class Stationary(NamedTuple):
    """A pair function in the form that `pairwise.grid` can sum.

    Attributes:
        terms: Pairs of a coefficient and a radial kernel whose only parameter is its length scale.
        scores: Maps points to their scores. If it is given, the pair function is the Stein kernel of the sum of the
            terms. Otherwise it is that sum itself.
        rebuilt: Maps a kernel to the pair function that has it in place of the sum of the terms.
        is_fitted: Whether the length scales come from the spread of the cloud, so that few points lie many of them out.
    """

    terms: tuple[tuple[Scalar, Any], ...]
    scores: Callable[[PyTree], Array] | None = None
    rebuilt: Callable[[Any], "PairFunction"] = lambda kernel: kernel
    is_fitted: bool = False


class PairFunction(Module):
    """A function of two points that `pairwise` can sum. Only `gram` is required; the rest enable faster methods."""

    def gram(self, x: PyTree, y: PyTree, exact: bool = False) -> Any:
        """The (n, m) matrix of values between n points x and m points y.

        With `exact`, |x - y|^2 must be computed from differences of coordinates, and not from matrix products.
        """
        raise NotImplementedError

    def floats_per_pair(self, dim: int) -> int:
        """The number of floats of working memory that `gram` needs for each pair. It determines the size of a tile."""
        return dim

    def sharpness(self) -> Scalar | None:
        """About 1 / length scale^2, the factor by which the kernel magnifies rounding errors in |x - y|^2.

        It is infinite if the length scale is unknown, and None if there is no need to check those errors.
        """
        return None

    def factored(self, dim: int) -> Factored | None:
        """The function as matrix products, if it has that form."""
        return None

    def stationary(self) -> Stationary | None:
        """The function as a sum of radial kernels or as its Stein kernel, if it can be summed on a grid."""
        return None
