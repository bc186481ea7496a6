"""Sums over pairs of points. No other package loops over pairs.

The matrix of pairs is cut into blocks, called tiles, and summed one tile at a time. Memory is therefore linear in the
number of points, also under differentiation. In up to three dimensions, a large sum of a smooth radial kernel is
computed on a grid, and then the time is linear too.

Points are pytrees of arrays with a common leading axis. The last tile is padded with copies of a real point, with
weight zero, so that a pair function is only ever evaluated at valid points.

The sums that other packages call:

- `totals`: the weighted sum over all pairs, and its gradient.
- `rows`: one sum for each point, such as a matrix-vector product or a force, and the matrix and its diagonal.
- `sums`: variants of those for particle systems, and inner products between many clouds.
- `cells`: sums over square blocks of the matrix, for the bootstrap of the goodness-of-fit test.
- `encounters`: sums of singular forces, softened for particles that come close within one time step.
- `dense` and `host`: kernel matrices and their derivatives as float64 NumPy arrays, for use outside compiled code.

The direct method, in O(N^2) time:

- `tiles`: cutting points into tiles, and choosing between matrix products and exact differences.
- `triangle`: the loop over unordered pairs of tiles.
- `sweeps`: what that loop computes on each pair of tiles.
- `batched`: applying a function to many clouds within a memory budget.

The methods in O(N) time:

- `grid`: convolution by FFT on a regular grid, in up to three dimensions. `totals` and `rows` choose it automatically.
- `splines`: the B-splines that transfer values between the points and that grid.
- `splitting`: a kernel as a smooth part, which the grid resolves, and a remainder of short range.
- `convolution`: the FFT that applies the smooth part.
- `neighbours`: the order of the points and the choice of tiles for summing the remainder.
- `chebyshev`: polynomial interpolation of any smooth kernel, in one or two dimensions.
- `chebyshev_degree`: the choice of the degree of that interpolation.
"""

from ksd_jax.pairwise.cells import cell_sums
from ksd_jax.pairwise.rows import diagonal, gradient_sums, matrix, matvec, row_sums
from ksd_jax.pairwise.tiles import any_in_batch, is_compact, map_rows, split, split_weights, tile_limit
from ksd_jax.pairwise.totals import total

__all__ = [
    "any_in_batch",
    "cell_sums",
    "diagonal",
    "gradient_sums",
    "is_compact",
    "map_rows",
    "matrix",
    "matvec",
    "row_sums",
    "split",
    "split_weights",
    "tile_limit",
    "total",
]
