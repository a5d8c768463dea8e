"""Judges: a model or a function that scores a trace from 0 to 1."""

from evalkit.scoring.judges.judge import Judge, JudgeSource, check_judge, identify, open_judge
from evalkit.scoring.judges.rubric import BUILT_IN_JUDGES

__all__ = ["BUILT_IN_JUDGES", "Judge", "JudgeSource", "check_judge", "identify", "open_judge"]
