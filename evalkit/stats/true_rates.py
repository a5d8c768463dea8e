"""What each case's true pass rate may be, given a few draws of it and of the other cases."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_RATES = np.sin(np.linspace(0, np.pi / 2, 17)) ** 2  # finest near 0 and 1, which are both on it
_FITS = 40
_STEPS = 150


def sample_true_rates(
    passes: NDArray[np.int64], draws: NDArray[np.int64], samples: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Plausible pass rates, shaped (samples, cases), by empirical Bayes.

    Ten passes in ten mean "always" in a suite where no case wavers, and "nearly always" where many do, so the prior
    is fitted to the suite. It is fitted to many reweightings of the cases, because it is uncertain too.
    """
    if ((passes == 0) | (passes == draws)).all():
        return np.tile(passes / draws, (samples, 1))
    records, record_of, sizes = np.unique([passes, draws], axis=1, return_inverse=True, return_counts=True)
    likelihood = _likelihood(*records)
    shares = rng.dirichlet(sizes, _FITS)
    priors = np.full((_FITS, len(_RATES)), 1 / len(_RATES))
    for _ in range(_STEPS):
        priors *= (shares / (priors @ likelihood.T)) @ likelihood

    # Every fit and record has its own cumulative posterior. Laid end to end, one search samples them all.
    cumulative = (priors[:, None, :] * likelihood).reshape(-1, len(_RATES)).cumsum(-1)
    end_to_end = cumulative / cumulative[:, -1:] + np.arange(len(cumulative))[:, None]
    posterior = (np.arange(samples) % _FITS)[:, None] * len(sizes) + record_of.ravel()
    found = np.searchsorted(end_to_end.ravel(), posterior + rng.random(posterior.shape), side="right")
    rates: NDArray[np.float64] = _RATES[found % len(_RATES)]
    return rates


def _likelihood(passes: NDArray[np.int64], draws: NDArray[np.int64]) -> NDArray[np.float64]:
    """Of each record at each rate, scaled so that a long record does not underflow."""
    chances = np.log(np.maximum([_RATES, 1 - _RATES], 1e-300))
    logs = np.stack([passes, draws - passes], axis=1) @ chances
    likelihood: NDArray[np.float64] = np.exp(logs - logs.max(axis=1, keepdims=True))
    return likelihood
