"""The records, files and statistics of a noise study, which scores the same traces again and again."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from msgspec.structs import replace

from evalkit.noise.labels import has_entries, write_csv
from evalkit.records.base import Record, Share, as_json
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy, Rule, reaches
from evalkit.records.run import Cost, Finding
from evalkit.records.score import JudgeIdentity
from evalkit.records.trace import Trace
from evalkit.stats.estimates import Z_95
from evalkit.stats.noise import DriftTest, Repeats, flip_rate, pooled_variance, sd_interval, sd_of_mean
from evalkit.store.documents import read_document, write_document
from evalkit.store.run_folder import REPORT, claimed, default_out, is_ours, owner_of_report

Interval = tuple[float, float]
TraceSource = Literal["frozen", "recorded", "fresh"]

STUDY_FILE = "noise.json"
PARTIAL_FILE = "noise-partial.json"
TO_LABEL_FILE = "to-label.csv"
MAX_CELL_CHARS = 30_000

SMALLEST_MARGIN = 0.02
LARGEST_MARGIN = 0.5
CHEAP_CANARY_CALLS = 60


class StudiedTrace(Record, frozen=True, kw_only=True):
    """A trace with each judge's repeated `scores`, and its `reasons` for the lowest and the highest."""

    id: str
    prompt: str
    trace: Trace
    scores: dict[str, list[Share]]
    reasons: dict[str, list[str]] = {}
    history: list[dict[str, Any]] = []


class LabelledScore(Record, frozen=True, kw_only=True):
    """A trace's label beside the judge's mean score."""

    trace: str
    case_id: str
    label: Literal["pass", "fail"]
    score: float
    note: str = ""


class Agreement(Record, frozen=True, kw_only=True, omit_defaults=False):
    """How one judge compares with the labels.

    A positive is a trace labelled `pass`. Intervals are 95%, and None is undefined. `unmatched` counts the labels whose
    trace was not scored, which are left out.
    """

    both_pass: int
    both_fail: int
    judge_only_pass: int
    label_only_pass: int
    kappa: float | None
    kappa_interval: Interval | None
    true_positive_rate: float | None
    true_positive_interval: Interval | None
    true_negative_rate: float | None
    true_negative_interval: Interval | None
    unmatched: int
    disagreements: list[LabelledScore]
    unmatched_cases: list[str] = []

    @property
    def labels(self) -> int:
        return self.both_pass + self.both_fail + self.judge_only_pass + self.label_only_pass


class JudgeNoise(Record, frozen=True, kw_only=True, omit_defaults=False):
    """How much one judge varies. None is unknown.

    Attributes:
        sd: The standard deviation within one trace.
        suite_sd: That of the mean over the cases, each judged once.
        agent_sd: That between the draws of one case, net of the judge's.
        margin: The margin that is proposed. There is none while scores are missing.
    """

    traces: int
    cases: int
    planned: int
    scored: int
    pass_at: float
    current_margin: float
    mean: float | None = None
    sd: float | None = None
    sd_interval: Interval | None = None
    flip_rate: float | None = None
    suite_sd: float | None = None
    agent_sd: float | None = None
    agent_sd_interval: Interval | None = None
    margin: float | None = None


class SavedStudy(Record, frozen=True, kw_only=True, omit_defaults=False):
    """The content of `noise.json`."""

    started: str
    suite: str
    source: TraceSource
    repeats: int
    judge: JudgeIdentity
    judges: dict[str, JudgeNoise]
    agreement: dict[str, Agreement] = {}
    findings: list[Finding] = []
    cost: Cost = Cost()
    traces: list[StudiedTrace] = []

    @property
    def is_complete(self) -> bool:
        return all(noise.scored == noise.planned for noise in self.judges.values())


def study_path(suite: Path, out: Path | str | None = None) -> Path:
    return Path(out or default_out(suite, "noise")) / STUDY_FILE


def read_study(path: Path) -> SavedStudy:
    return read_document(path, SavedStudy)


def claimed_study(path: Path) -> AbstractContextManager[None]:
    """Become the only writer of a study, before any call is paid for."""
    return claimed(path.parent, "noise", [STUDY_FILE, PARTIAL_FILE])


def write_study(path: Path, study: SavedStudy) -> Path:
    """Save the study and a CSV file of its traces to label, and return where the study went.

    One that was cut short goes beside a complete one, and never replaces it.
    """
    if not study.is_complete and _holds_complete_study(path):
        write_document(path.with_name(PARTIAL_FILE), study)
        return path.with_name(PARTIAL_FILE)
    write_document(path, study)
    path.with_name(PARTIAL_FILE).unlink(missing_ok=True)
    if report := report_of(path):  # it shows the last study's figures
        report.unlink()
    to_label = path.with_name(TO_LABEL_FILE)
    if study.traces and (not to_label.exists() or (is_ours(to_label) and not has_entries(to_label))):
        distinct = {each.id: each for each in study.traces}.values()
        write_csv(to_label, [_row(name, each) for each in distinct for name in each.scores])
    return path


def report_of(path: Path) -> Path | None:
    """The report of the study at this path, if it has one."""
    report = path.with_name(REPORT)
    is_its_own = path.name == STUDY_FILE and is_ours(report) and owner_of_report(path.parent) == "noise"
    return report if is_its_own else None


def _holds_complete_study(path: Path) -> bool:
    try:
        return path.exists() and read_study(path).is_complete
    except InputError:
        return False


def _row(judge: str, studied: StudiedTrace) -> dict[str, str]:
    """Without the judge's score, which would sway the label."""
    trace = studied.trace
    calls = [[call.name, call.arguments, call.error or call.result] for call in trace.known_calls]
    spoken = [each for each in [*studied.history, *trace.messages] if each["role"] != "tool" and each.get("content")]
    conversation = [f"{each['role']}: {each['content']}" for each in spoken]
    texts = {
        "prompt": studied.prompt,
        "tool_calls": "\n".join(as_json(call) for call in calls),
        "output": "\n\n".join(conversation if len(trace.turns) > 1 or studied.history else trace.said),
    }
    row = {"trace": studied.id, "case_id": trace.case_id, "judge": judge, "label": "", "note": ""}
    rest = f" [the rest is in {STUDY_FILE}]"
    return row | {key: text[:MAX_CELL_CHARS] + rest * (len(text) > MAX_CELL_CHARS) for key, text in texts.items()}


def summarize(
    name: str, traces: Sequence[StudiedTrace], *, repeats: int, rule: Rule, weights: Mapping[str, float], judges: int
) -> JudgeNoise:
    """The noise of the judge `name`. `judges` is how many the suite has, which sets the size of the canary."""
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


def under_policy(study: SavedStudy, policy: Policy, changed_judges: Collection[str] = ()) -> SavedStudy:
    """The study by today's rules. A judge gets no margin if it lacks scores or has changed since."""
    judges = {}
    for name, noise in study.judges.items():
        rule, scores = policy.rule(name), [each.scores[name] for each in study.traces if each.scores.get(name)]
        judges[name] = replace(
            noise,
            pass_at=rule.pass_at,
            current_margin=rule.margin,
            flip_rate=flip_rate([[reaches(score, rule.pass_at) for score in each] for each in scores]),
            margin=noise.margin if noise.scored == noise.planned and name not in changed_judges else None,
        )
    return replace(study, judges=judges)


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
    """The standard deviation between a case's draws, each the mean of `repeats` scores, less the judge's share."""
    total = pooled_variance(draw_scores)
    return None if total is None else math.sqrt(max(0.0, total - judge_sd**2 / repeats))


def agent_sd_interval(draw_scores: Repeats, *, judge_sd: Interval, repeats: int) -> Interval | None:
    """Each end of the interval between draws, less the judge's share at the other end of its own."""
    if (total := sd_interval(draw_scores)) is None:
        return None
    low, high = (math.sqrt(max(0.0, sd**2 - own**2 / repeats)) for sd, own in zip(total, judge_sd[::-1], strict=True))
    return low, high


def gain_from_doubling(*, agent_sd: float, judge_sd: float) -> tuple[float, float]:
    """The share of a mean's noise that goes with twice the draws, and with twice the repeats."""
    total = agent_sd**2 + judge_sd**2
    return (1 - math.sqrt(0.5), 1 - math.sqrt(1 - judge_sd**2 / 2 / total)) if total else (0.0, 0.0)
