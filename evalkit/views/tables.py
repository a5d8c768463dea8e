"""A run as a pandas DataFrame."""

from typing import TYPE_CHECKING

from evalkit.records.run import Run

if TYPE_CHECKING:
    import pandas as pd

_SCORE_COLUMNS = ["case_id", "draw", "evaluator", "repeat", "status", "value", "reason"]


def scores_table(run: Run) -> "pd.DataFrame":
    """One row a score. `value` is NaN unless `status` is "scored", so check the status before taking a mean."""
    import pandas as pd

    rows = [
        (
            score.case_id,
            score.draw,
            score.evaluator,
            score.repeat,
            score.status,
            score.value,
            score.reason or "; ".join(map(str, score.misses)),
        )
        for score in run.scores
    ]
    return pd.DataFrame(rows, columns=_SCORE_COLUMNS).astype({"draw": int, "repeat": int, "value": float})
