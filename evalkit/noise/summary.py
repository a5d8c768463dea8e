"""One judge's repeated scores, summed up, and the margin that they call for."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from evalkit.noise.records import JudgeNoise, StudiedTrace
from evalkit.records.policy import Rule, reaches
from evalkit.stats.drift import DriftTest
from evalkit.stats.estimates import Z_95
from evalkit.stats.noise import Repeats, flip_rate, pooled_variance, sd_interval, sd_of_mean

SMALLEST_MARGIN = 0.02
LARGEST_MARGIN = 0.5
CHEAP_CANARY_CALLS = 60


def summarize(
    name: str, traces: Sequence[StudiedTrace], *, repeats: int, rule: Rule, weights: Mapping[str, float], judges: int
) -> JudgeNoise:
    by_case = scores_by_case(name, traces)
    scores = [each for draws in by_case.values() for each in draws]
    planned = sum(name in each.scores for each in traces)
    noise = JudgeNoise(
        traces=planned,
        cases=len(by_case),
        planned=planned * repeats,
        scored=sum(map(len, scores)),
        pass_at=rule.pass_at,
        current_margin=rule.margin,
    )
    if (variance := pooled_variance(scores)) is None:
        return noise
    case_weights = [weights[case_id] for case_id in by_case]
    case_variances = [variance if (own := pooled_variance(draws)) is None else own for draws in by_case.values()]
    suite_sd = sd_of_mean(case_variances, case_weights)
    return replace(
        noise,
        mean=fmean([fmean(map(fmean, draws)) for draws in by_case.values()], case_weights),
        sd=math.sqrt(variance),
        sd_interval=sd_interval(scores),
        flip_rate=flip_rate([[reaches(score, rule.pass_at) for score in each] for each in scores]),
        suite_sd=suite_sd,
        margin=proposed_margin(scores, suite_sd=suite_sd, judges=judges),
    )


def scores_by_case(name: str, traces: Sequence[StudiedTrace]) -> dict[str, list[list[float]]]:
    """For each case, the repeats of each of its draws."""
    by_case = defaultdict(list)
    for each in traces:
        if repeats := each.scores.get(name):
            by_case[each.trace.case_id].append(repeats)
    return by_case


def proposed_margin(scores: Repeats, *, suite_sd: float, judges: int) -> float:
    """Wide enough for 95% of the gaps that the judge alone puts between two runs, and for a cheap canary."""
    between_runs = Z_95 * math.sqrt(2) * suite_sd
    for_canary = DriftTest.of(scores, margin=between_runs, groups=2 * judges).shift_caught_with(CHEAP_CANARY_CALLS) / 2
    return min(LARGEST_MARGIN, math.ceil(100 * max(between_runs, for_canary, SMALLEST_MARGIN)) / 100)


def agent_sd(draw_scores: Repeats, *, judge_sd: float, repeats: int) -> float | None:
    """From each case's draws, each the mean of `repeats` scores, less what the judge adds to their spread."""
    total = pooled_variance(draw_scores)
    return None if total is None else math.sqrt(max(0.0, total - judge_sd**2 / repeats))


def gain_from_doubling(*, agent_sd: float, judge_sd: float) -> tuple[float, float]:
    """The share of a mean's noise that goes with twice the draws, and with twice the repeats."""
    total = agent_sd**2 + judge_sd**2
    return (1 - math.sqrt(0.5), 1 - math.sqrt(1 - judge_sd**2 / 2 / total)) if total else (0.0, 0.0)
