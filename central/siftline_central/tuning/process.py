"""A scikit-learn Gaussian process that holds up on a handful of trials.

Its kernel is a Matérn with a length for each feature, plus a linear one, plus noise. A study has
too few trials for maximum likelihood, so each parameter has a log-normal prior, and is fitted for
its most probable value. N is the number of trials, and F of features.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

from siftline_common.schema import Array

_REFIT_GROWTH = 1.4  # kernels are fitted again when the trials have grown by this factor
_FIRST_REFIT = 4
_ITERATIONS = 8
_LENGTH_DOUBT = 0.7  # the spread of the prior on a length's logarithm
_VARIANCE_DOUBT = 1.5


class Belief(NamedTuple):
    """Of the expected value: `spread` leaves out the noise of a single trial."""

    mean: Array
    spread: Array


class Process:
    """`lengths` (F) and the two spreads are the medians of the priors."""

    def __init__(self, lengths: Array, spread: float, noise: float, slopes: float) -> None:
        self._lengths = lengths
        shape = Matern(np.ones(len(lengths)), (0.03, 100), nu=2.5)
        line = ConstantKernel(slopes**2, "fixed") * DotProduct(3 / slopes, "fixed")
        self._kernel = ConstantKernel(spread**2, (1e-6, 100)) * (shape + line) + WhiteKernel(
            noise**2, (1e-7, 10)
        )
        self._prior = self._kernel.theta
        self._doubt = np.r_[_VARIANCE_DOUBT, np.full(len(lengths), _LENGTH_DOUBT), _VARIANCE_DOUBT]
        self._refit_at = float(_FIRST_REFIT)
        self._regressor = GaussianProcessRegressor(self._kernel)
        self._level = 0.0

    @property
    def noise(self) -> float:
        """The spread of repeated trials."""
        return float(np.sqrt(self._kernel.k2.noise_level))

    def fit(self, features: Array, values: Array, doubts: Array, *, refit: bool = False) -> None:
        """N×F, N and N. `doubts` are spreads that come on top of the noise."""
        refit = len(values) >= (_FIRST_REFIT if refit else self._refit_at)
        self._level = float(values.mean())
        self._regressor = GaussianProcessRegressor(
            self._kernel, alpha=doubts**2 + 1e-9, optimizer=self._most_probable if refit else None
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # a bound is an answer too
            self._regressor.fit(features / self._lengths, values - self._level)
        self._kernel = self._regressor.kernel_
        if refit:
            self._refit_at = _REFIT_GROWTH * len(values)

    def predict(self, features: Array) -> Belief:
        mean, spread = self._regressor.predict(features / self._lengths, return_std=True)
        return Belief(mean + self._level, np.sqrt(np.maximum(spread**2 - self.noise**2, 1e-12)))

    def _most_probable(
        self, objective: Callable[..., Any], start: Array, bounds: Array
    ) -> tuple[Array, float]:
        def penalised(theta: Array) -> tuple[float, Array]:
            value, gradient = objective(theta)
            distance = (theta - self._prior) / self._doubt
            return value + distance @ distance / 2, gradient + distance / self._doubt

        options = {"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS, "ftol": 1e-3}
        found = minimize(
            penalised, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options
        )
        return found.x, float(found.fun)
