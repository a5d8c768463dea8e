"""Judges: a model or a function that scores a trace from 0 to 1."""

from evalkit.scoring.judges.judge import Judge, JudgeSource, check_judge, identify, open_judge

__all__ = ["Judge", "JudgeSource", "check_judge", "identify", "open_judge"]
