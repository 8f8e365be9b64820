"""A Gaussian process that guesses how good an untried config is."""

import math

import numpy as np
from scipy import linalg, optimize, special

Array = np.ndarray

# Normal priors, as mean and deviation, on the logarithms of the parameters.
WEIGHT_PRIOR, NOISE_PRIOR, AMPLITUDE_PRIOR = (-1.0, 1.5), (-4.0, 1.5), (0.0, 1.0)
NOISE_FLOOR = 1e-3
FIT_STEPS = 10


def _scaled_distance(a: Array, b: Array, weights: Array) -> Array:
    a, b = a * np.sqrt(weights), b * np.sqrt(weights)
    squared = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T
    return np.sqrt(3 * np.maximum(squared, 0))


class Surrogate:
    """A Matern 3/2 kernel with a weight per feature, plus a constant."""

    def __init__(self, features: int) -> None:
        priors = [WEIGHT_PRIOR] * features + [NOISE_PRIOR, AMPLITUDE_PRIOR]
        self._mean, self._deviation = np.array(priors).T
        self._logs = self._mean.copy()

    def fit(self, x: Array, y: Array) -> None:
        """Move the kernel's parameters toward those that best explain the data."""
        bounds = [(-9, 5)] * len(self._logs)
        self._logs = optimize.minimize(
            self._loss,
            self._logs,
            (x, y),
            "L-BFGS-B",
            True,
            bounds=bounds,
            options={"maxiter": FIT_STEPS},
        ).x

    def _loss(self, logs: Array, x: Array, y: Array) -> tuple[float, Array]:
        weights, noise, amplitude = np.exp(logs[:-2]), math.exp(logs[-2]), math.exp(logs[-1])
        r = _scaled_distance(x, x, weights)
        decay = amplitude * np.exp(-r)
        factor = linalg.cho_factor((1 + r) * decay + 1 + (noise + NOISE_FLOOR) * np.eye(len(x)))
        inverse = linalg.cho_solve(factor, np.eye(len(x)))
        alpha = inverse @ y
        slope = (inverse - np.outer(alpha, alpha)) / 2
        pull = slope * decay
        by_weight = -3 * weights * (pull.sum(1) @ x**2 - ((pull @ x) * x).sum(0))
        gradient = np.array([*by_weight, noise * np.trace(slope), (pull * (1 + r)).sum()])
        z = (logs - self._mean) / self._deviation
        loss = y @ alpha / 2 + np.log(np.diag(factor[0])).sum() + z @ z / 2
        return float(loss), gradient + z / self._deviation

    def _covariance(self, a: Array, b: Array) -> Array:
        r = _scaled_distance(a, b, np.exp(self._logs[:-2]))
        return math.exp(self._logs[-1]) * (1 + r) * np.exp(-r) + 1

    def improvement(self, x: Array, y: Array, pending: Array, candidates: Array) -> Array:
        """Each candidate's expected gain over the largest `y`.

        Points that are `pending` lower the uncertainty around them, and leave the mean as it is.
        """
        known, noise = np.vstack([x, pending]), math.exp(self._logs[-2]) + NOISE_FLOOR
        lower = linalg.cholesky(self._covariance(known, known) + noise * np.eye(len(known)), True)
        solved = linalg.solve_triangular(lower, self._covariance(known, candidates), lower=True)
        mean = linalg.solve_triangular(lower[: len(x), : len(x)], y, lower=True) @ solved[: len(x)]
        spread = np.sqrt(np.maximum(math.exp(self._logs[-1]) + 1 - (solved**2).sum(0), 1e-12))
        z = (mean - y.max()) / spread
        return spread * (z * special.ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))
