"""95% intervals."""

import math

Z_95 = 1.959964


def wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    """The interval of a share. It has a width even when every trial went the same way."""
    centre = (successes + Z_95**2 / 2) / (trials + Z_95**2)
    half = Z_95 * math.sqrt(successes * (trials - successes) / trials + Z_95**2 / 4) / (trials + Z_95**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def mean_interval(mean: float, standard_error: float) -> tuple[float, float]:
    """The interval of the mean of an amount, which cannot be negative."""
    return max(mean - Z_95 * standard_error, 0.0), mean + Z_95 * standard_error


def score_interval(mean: float, standard_error: float, scores: int) -> tuple[float, float]:
    """The interval of a mean score from 0 to 1. Scores that all agree still leave room for a rare one that differs."""
    unseen = 1 - 0.05 ** (1 / scores)
    low, high = mean_interval(mean, standard_error)
    return min(low, mean * (1 - unseen)), min(max(high, mean + (1 - mean) * unseen), 1.0)
