"""pass^k: the chance that k draws of a case all pass."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def pass_k(passes: ArrayLike, draws: ArrayLike, k: ArrayLike) -> NDArray[np.float64]:
    """The unbiased estimate for each case, C(passes, k) / C(draws, k). The three arguments broadcast.

    Raising the pass rate to the power k would overstate it, the more so the fewer the draws.
    """
    passes, draws, k = np.broadcast_arrays(passes, draws, k)
    if (k > draws).any():
        raise ValueError("pass^k needs at least k draws of every case")
    chance = np.ones(passes.shape)
    for taken in range(k.max(initial=0)):
        chance *= np.divide(np.maximum(passes - taken, 0), draws - taken, out=np.ones(passes.shape), where=taken < k)
    return chance
