"""How well a judge agrees with the suite's labels. It takes scores that are already paid for, and no call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from evalkit.noise.labels import Label, labels_path, suite_labels, trace_id
from evalkit.noise.study import Agreement, LabelledScore, SavedStudy, StudiedTrace, read_study, study_path
from evalkit.records.policy import Rule, reaches
from evalkit.records.run import Finding
from evalkit.records.settings import Suite
from evalkit.records.trace import FrozenTrace
from evalkit.records.wording import listed
from evalkit.running.canary import current_frozen
from evalkit.stats.estimates import wilson_interval
from evalkit.store.documents import read_lines, write_lines
from evalkit.store.files import locked
from evalkit.store.parsing import did_you_mean
from evalkit.store.redaction import current_redactor
from evalkit.store.suite import LABELLED_FILE, judge_names
from evalkit.store.traces import next_free_draw

_HOW_TO_LABEL = "Run `evalkit noise`, label its traces in the noise notebook or to-label.csv, then `evalkit baseline`."


class Measurement(NamedTuple):
    """A value with its 95% interval. Both are None where the labels leave it undefined."""

    value: float | None = None
    interval: tuple[float, float] | None = None


class Confusion(NamedTuple):
    """The counts of traces by whether the label passes them and whether the judge does."""

    both_pass: int
    both_fail: int
    judge_only_pass: int
    label_only_pass: int

    @classmethod
    def of(cls, verdicts: Iterable[tuple[bool, bool]]) -> "Confusion":
        """From pairs of whether the label passes a trace and whether the judge does."""
        counts = Counter(verdicts)
        return cls(counts[True, True], counts[False, False], counts[False, True], counts[True, False])

    def true_positive_rate(self) -> Measurement:
        return _rate(self.both_pass, self.both_pass + self.label_only_pass)

    def true_negative_rate(self) -> Measurement:
        return _rate(self.both_fail, self.both_fail + self.judge_only_pass)

    def kappa(self) -> Measurement:
        """Cohen's kappa, with the raw agreement's interval on its scale, so that a few labels are not certain."""
        total = sum(self)
        if total in (self.both_pass, self.both_fail):
            return Measurement()
        labelled = (self.both_pass + self.label_only_pass) / total
        judged = (self.both_pass + self.judge_only_pass) / total
        by_chance = labelled * judged + (1 - labelled) * (1 - judged)

        def beyond_chance(agreement: float) -> float:
            return max(-1.0, (agreement - by_chance) / (1 - by_chance))

        agreed = self.both_pass + self.both_fail
        low, high = wilson_interval(agreed, total)
        return Measurement(beyond_chance(agreed / total), (beyond_chance(low), beyond_chance(high)))


def _rate(hits: int, total: int) -> Measurement:
    return Measurement(hits / total, wilson_interval(hits, total)) if total else Measurement()


def study_agreement(study: SavedStudy, labels: Sequence[Label]) -> dict[str, Agreement]:
    """For each of the study's judges that has labels."""
    if study.source == "recorded":
        # Only in files that the user gave does a draw's number go on meaning the same trace.
        ids = {(each.trace.case_id, each.trace.draw): each.id for each in study.traces}
        labels = [replace(each, trace=each.trace or ids.get((each.case_id or "", each.draw or 0))) for each in labels]
    labelled = {label.judge for label in labels}
    judges = {name: noise for name, noise in study.judges.items() if name in labelled}
    return {name: _agreement(name, study.traces, labels, noise.pass_at) for name, noise in judges.items()}


def label_findings(suite: Suite, labels: Sequence[Label], agreement: dict[str, Agreement]) -> list[Finding]:
    """Findings for labels that match no judge or no trace, and for each judge that misses its `min_kappa`."""
    policy, names = suite.settings.policy, judge_names(suite.cases)
    strays = [
        Finding(
            code="labels_for_unknown_judge",
            level="warning",
            message=f'No case names "{name}", which some labels do; {did_you_mean(name, names)}',
        )
        for name in sorted({label.judge for label in labels} - set(names))
    ]
    return strays + [each for name in agreement for each in _findings(name, agreement[name], policy.rule(name))]


def agreement_findings(suite: Suite) -> list[Finding]:
    """Hold each judge that has a `min_kappa` to it, on the frozen traces, whose scores the canary checks."""
    policy = suite.settings.policy
    names = [name for name in judge_names(suite.cases) if policy.rule(name).min_kappa is not None]
    if not names:
        return []
    labels, traces = suite_labels(suite), _frozen(suite)
    agreement = {name: _agreement(name, traces, labels, policy.rule(name).pass_at) for name in names}
    return label_findings(suite, labels, agreement)


def labelled_traces(suite: Suite, candidates: Sequence[FrozenTrace] = ()) -> list[FrozenTrace]:
    """The labelled traces that a new baseline must freeze beside its `candidates`, or the labels would be lost."""
    if not labels_path(suite).exists():
        return []
    verdicts = defaultdict(list)
    for label in suite_labels(suite):
        verdicts[label.trace].append(label.label == "pass")
    cases = {case.id: current_redactor().record(case) for case in suite.cases}
    seen = {trace_id(cases[trace.case_id], trace) for trace in candidates}
    draws = defaultdict(set)
    for trace in candidates:
        draws[trace.case_id].add(trace.draw)
    studied = read_study(study_path(suite.folder)).traces if study_path(suite.folder).exists() else []
    kept = []
    for each in [*_frozen(suite), *studied, *kept_traces(suite)]:
        case = cases.get(each.trace.case_id)
        if each.id in verdicts and each.id not in seen and case and trace_id(case, each.trace) == each.id:
            seen.add(each.id)
            draw = next_free_draw(draws[case.id])
            draws[case.id].add(draw)
            fields: dict[str, Any] = {"passed": all(verdicts[each.id])} | asdict(each.trace)
            kept.append(replace(FrozenTrace(**fields), draw=draw, scores={}))
    return kept


def kept_traces(suite: Suite) -> list[StudiedTrace]:
    """The traces that have been labelled. A label holds only a hash, and means nothing once its trace is gone."""
    path = suite.folder / LABELLED_FILE
    return list(read_lines(path, StudiedTrace)) if path.exists() else []


def keep_labelled(suite: Suite, traces: Sequence[StudiedTrace]) -> None:
    """Add these to `kept_traces`."""
    if not traces:
        return
    with locked(path := suite.folder / LABELLED_FILE):
        kept = {each.id: each for each in kept_traces(suite)}
        if new := {each.id: replace(each, scores={}, reasons={}) for each in traces if each.id not in kept}:
            write_lines(path, (kept | new).values())


def _frozen(suite: Suite) -> list[StudiedTrace]:
    clean = current_redactor().record
    return [
        StudiedTrace(id=trace_id(clean(case), trace), prompt=case.prompt, trace=trace, scores=trace.scores)
        for case, trace in current_frozen(suite.cases, suite.frozen)
    ]


def _agreement(name: str, traces: Iterable[StudiedTrace], labels: Iterable[Label], pass_at: float) -> Agreement:
    scores: defaultdict[str | None, list[float]] = defaultdict(list)
    case_ids = {}
    for each in traces:
        scores[each.id] += each.scores.get(name, [])
        case_ids[each.id] = each.trace.case_id
    own = {label.key: label for label in labels if label.judge == name}.values()
    matched = [
        LabelledScore(
            trace=label.trace,
            case_id=case_ids[label.trace],
            label=label.label,
            score=fmean(scores[label.trace]),
            note=label.note,
        )
        for label in own
        if label.trace and scores[label.trace]
    ]
    verdicts = [(each.label == "pass", reaches(each.score, pass_at)) for each in matched]
    confusion = Confusion.of(verdicts)
    kappa, positives, negatives = confusion.kappa(), confusion.true_positive_rate(), confusion.true_negative_rate()
    return Agreement(
        **confusion._asdict(),
        kappa=kappa.value,
        kappa_interval=kappa.interval,
        true_positive_rate=positives.value,
        true_positive_interval=positives.interval,
        true_negative_rate=negatives.value,
        true_negative_interval=negatives.interval,
        unmatched=len(own) - len(matched),
        unmatched_cases=sorted({label.case_id for label in own if label.case_id and not scores[label.trace]}),
        disagreements=[each for each, (label, judge) in zip(matched, verdicts, strict=True) if label != judge],
    )


def _findings(name: str, agreement: Agreement, rule: Rule) -> Iterable[Finding]:
    if agreement.unmatched:
        total = agreement.unmatched + agreement.labels
        message = f"{agreement.unmatched} of the {total} labels for {name} match no scored trace, and were left out."
        message += f" They are of {listed(agreement.unmatched_cases)}." if agreement.unmatched_cases else ""
        yield Finding(
            code="labels_unmatched",
            level="warning",
            message=message,
            remedy="A label goes by the `trace` id in to-label.csv, which changes when the case's prompt, rubric or "
            "reference is edited. Undo the edit, or label the new traces.",
            case_ids=agreement.unmatched_cases,
        )
    if rule.min_kappa is None:
        return
    only_warns = rule.on_miss == "warn"
    if agreement.kappa is None:
        yield Finding(
            code="too_few_labels",
            level="warning" if only_warns else "error",
            message=f"{name} has a min_kappa, which needs traces labelled pass and traces labelled fail; "
            f"it has {agreement.both_pass} and {agreement.both_fail}.",
            remedy=_HOW_TO_LABEL,
        )
    elif not reaches(agreement.kappa, rule.min_kappa):
        yield Finding(
            code="kappa_missed",
            level="warning" if only_warns else "inconclusive",
            message=f"{name} disagrees with {len(agreement.disagreements)} of {agreement.labels} labels: "
            f"its kappa is {agreement.kappa:.3f}, below the min_kappa of {rule.min_kappa:g}.",
            remedy="Read the disagreements with `evalkit noise`, fix the rubric or a label, then `evalkit baseline`.",
            case_ids=list(dict.fromkeys(each.case_id for each in agreement.disagreements)),
        )
