"""Gaussian approximations of the target, which serve as whitened coordinates."""

from typing import Any, NamedTuple

import numpy as np

_DENSE_LIMIT = 512  # above this dimension, a frame only rescales each coordinate


def transform(blocks: Any, vectors: Any) -> Any:
    """Multiply the rows of `vectors` by a block-diagonal matrix, given as (blocks, b, b). NumPy or JAX."""
    if blocks.shape[-1] == 1:
        return vectors * blocks[:, 0, 0]
    return vectors @ blocks[0].T


def matrix_power(matrices: np.ndarray, power: float, limits: tuple[float, float] = (1e-30, np.inf)) -> np.ndarray:
    """A power of symmetric matrices, with the eigenvalues' magnitudes clipped to `limits`."""
    values, vectors = np.linalg.eigh(np.clip(np.nan_to_num(matrices), -1e150, 1e150))
    return vectors * np.clip(np.abs(values), *limits)[:, None] ** power @ vectors.mT


class Frame(NamedTuple):
    """x = mean + scale z. The scale is one lower-triangular block, or d blocks of size one."""

    mean: np.ndarray
    scale: np.ndarray
    inverse: np.ndarray

    @classmethod
    def standard(cls, mean: np.ndarray) -> "Frame":
        identity = np.eye(len(mean))[None] if len(mean) <= _DENSE_LIMIT else np.ones((len(mean), 1, 1))
        return cls(mean, identity, identity)

    def place(self, z: np.ndarray) -> np.ndarray:
        return self.mean + transform(self.scale, z)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return transform(self.inverse, x - self.mean)

    def whiten_scores(self, scores: np.ndarray) -> np.ndarray:
        return transform(self.scale.mT, scores)

    @property
    def log_volume(self) -> float:
        return float(np.log(np.diagonal(self.scale, axis1=1, axis2=2)).sum())

    @property
    def sds(self) -> np.ndarray:
        return np.linalg.norm(self.scale, axis=2).ravel()

    @property
    def conditional_sds(self) -> np.ndarray:
        """Of each coordinate given all the others."""
        return 1 / np.linalg.norm(self.inverse, axis=1).ravel()

    def stretched(self, factor: np.ndarray) -> "Frame":
        """Compose the scale with blocks that act on z. Triangular form keeps similar frames aligned."""
        upper: Any = np.linalg.qr((self.scale @ factor).mT, mode="r")
        upper *= np.where(np.diagonal(upper, axis1=1, axis2=2) < 0, -1, 1)[..., None]
        return Frame(self.mean, upper.mT, np.linalg.inv(upper).mT)

    def covariance(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The blocks of a weighted covariance, shrunk towards its diagonal as far as rows are scarce."""
        count, size = len(rows), self.scale.shape[-1]
        centred = (rows - weights @ rows) * np.sqrt(weights)[:, None]
        blocks = centred.reshape(count, -1, size).swapaxes(0, 1)
        covariance = blocks.mT @ blocks
        return covariance * (count + size * np.eye(size)) / (count + size) + 1e-12 * np.eye(size)

    def refit(self, points: np.ndarray, scores: np.ndarray) -> tuple["Frame", float]:
        """Fit to points and their scores. Also return the points' largest sd in the new frame.

        The new covariance is the geometric mean of Cov(x) and Cov(s)^-1, which minimises the Fisher
        divergence. For a Gaussian target it is right even while the points are far from stationary.
        """
        z, s = np.clip([self.whiten(points), self.whiten_scores(scores)], -1e50, 1e50)
        weights = np.ones(len(z))
        for rows in (z, s):  # a stray chain must not set the scale
            squares = np.sum((rows - np.median(rows[:: 1 + len(rows) // 512], axis=0)) ** 2, axis=1) + 1e-300
            weights = np.minimum(weights, 100 * np.median(squares) / squares)
        weights /= weights.sum()
        spread = self.covariance(z, weights)
        root = matrix_power(spread, 0.5)
        # A smooth density has Cov(s) >= Cov(x)^-1. A quarter of that bound is added for the flat ones.
        values, vectors = np.linalg.eigh(root @ self.covariance(s, weights) @ root)
        values = np.maximum(values, 0) + 0.25
        factor = root @ vectors * (values / 1.25)[:, None] ** -0.25
        return self._replace(mean=weights @ points).stretched(factor), float(values.max() / 1.25) ** 0.25


class Mixture(NamedTuple):
    """One frame for each mode, stacked, with rough log-weights."""

    stacked: Frame
    log_weights: np.ndarray

    @classmethod
    def of(cls, frames: list[Frame], log_weights: Any) -> "Mixture":
        stacked = Frame(*map(np.stack, zip(*frames, strict=True)))
        return cls(stacked, log_weights - np.logaddexp.reduce(log_weights))

    @property
    def frames(self) -> list[Frame]:
        return [Frame(*fields) for fields in zip(*self.stacked, strict=True)]

    @property
    def proposal(self) -> np.ndarray:
        """Probabilities that visit every mode, however wrong the weights are."""
        return (np.exp(self.log_weights) + 1 / len(self.log_weights)) / 2

    def by_mode(self, method: Any, modes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Apply a method of `Frame` to each row, in the frame of its mode."""
        result = np.empty_like(rows)
        for k, frame in enumerate(self.frames):
            result[modes == k] = method(frame, rows[modes == k])
        return result

    def log_shares(self, points: np.ndarray) -> np.ndarray:
        """The log-probability of each mode given each point, as (N, modes)."""
        if len(self.log_weights) == 1:
            return np.zeros((len(points), 1))
        logits = [-np.sum(frame.whiten(points) ** 2, axis=1) / 2 - frame.log_volume for frame in self.frames]
        joint = np.transpose(logits) + self.log_weights
        return joint - np.logaddexp.reduce(joint, axis=1, keepdims=True)
