"""A run's scores as a pandas DataFrame."""

import pandas as pd

from evalkit.records.run import Run
from evalkit.views.html import styled
from evalkit.views.text import visible

_SCORE_COLUMNS = ["case_id", "draw", "evaluator", "repeat", "status", "value", "reason"]


class LiteralFrame(pd.DataFrame):
    """A DataFrame whose text a notebook shows whole and literally. pandas would clip it at 50 characters."""

    @property
    def _constructor(self) -> type["LiteralFrame"]:
        return LiteralFrame

    def _repr_html_(self) -> str:
        return styled(visible(self.to_html(max_rows=pd.get_option("display.max_rows"), show_dimensions=True)))


def scores_table(run: Run) -> pd.DataFrame:
    """One row a score. `value` is NaN unless `status` is "scored", so check the status before taking a mean."""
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
    return LiteralFrame(rows, columns=_SCORE_COLUMNS).astype({"draw": int, "repeat": int, "value": float})
