"""The distance from a vector to the affine span of sample vectors, by ridge regression."""

from __future__ import annotations

import numpy as np

from edgeadapt_runtime.utils.types import Array

# The floor on leave-one-out residuals. Images of a static scene are nearly identical, and without
# a floor sensor noise would count as an anomaly.
MIN_RESIDUAL = 0.1


class RidgeSubspace:
    """Measures how well a vector is reconstructed by an affine combination of samples.

    A change in class proportions is such a combination, so it leaves only a small residual.

    Args:
        samples: Shape (N, D).
        ridge: The L2 penalty on the coefficients of the combination.
        extra_directions: Further directions that the combination may use, shape (K, D).

    Attributes:
        leave_one_out_residuals: Each sample's residual against the others, shape (N,).
    """

    def __init__(self, samples: Array, ridge: float, extra_directions: Array | None = None) -> None:
        sample_count = len(samples)
        self._mean = samples.mean(0)
        basis = samples - self._mean
        if extra_directions is not None:
            basis = np.concatenate([basis, extra_directions])
        basis = basis.astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(basis @ basis.T)
        eigenvectors /= np.sqrt(eigenvalues.clip(0) + ridge)
        self._projection = (eigenvectors.T @ basis).astype(np.float32)
        # The leave-one-out residuals in closed form, by the Sherman-Morrison formula.
        leverage_complement = ridge * np.square(eigenvectors[:sample_count]).sum(1)
        denominator = np.maximum(leverage_complement - 1 / sample_count, 1e-9)
        squared_residuals = ridge * (1 - leverage_complement) / denominator
        self.leave_one_out_residuals = np.sqrt(squared_residuals.clip(MIN_RESIDUAL**2))

    def compute_residual(self, vector: Array) -> float:
        """Return the square root of the minimum ridge loss for `vector`, of shape (D,)."""
        centered = (vector - self._mean).astype(np.float32)
        # A matrix product would start the BLAS threads, which then busy-wait.
        projected = np.einsum("ij,j->i", self._projection, centered)
        return max(float(np.square(centered).sum() - np.square(projected).sum()), 0.0) ** 0.5
