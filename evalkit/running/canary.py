"""The canary: frozen traces, scored when the baseline is recorded and again before a gate's first call to a judge."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import fmean
from typing import Literal

from msgspec.structs import replace

from evalkit.agents.event_loop import finish_all
from evalkit.records.base import fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from evalkit.records.policy import Policy, reaches
from evalkit.records.run import CanaryGroup, Finding
from evalkit.records.trace import FrozenTrace
from evalkit.scoring.judges.judge import Scorer
from evalkit.stats.noise import FEWEST_FROZEN_CALLS, MOST_CALLS, DriftTest
from evalkit.store.redaction import current_redactor

MOST_TRACES = 12


@dataclass(eq=False)
class _Watched:
    """One judge on one frozen trace: its scores at the baseline, and those of the latest pass."""

    judge: str
    case: Case
    trace: FrozenTrace
    before: list[float]
    after: list[float] = field(default_factory=list)
    calls: int = 0
    fault: str = ""

    async def rescore(self, score: Scorer, repeats: int) -> list[float]:
        numbers = range(self.calls, self.calls + repeats)
        self.calls += len(numbers)
        scores = await finish_all(score(self.judge, self.case, self.trace, repeat) for repeat in numbers)
        self.fault = next((each.reason for each in scores if each.value is None), self.fault)
        return [each.value for each in scores if each.value is not None]


@dataclass
class _Group:
    """One judge's passing or failing frozen traces, which are tested for drift together."""

    judge: str
    name: Literal["passing", "failing"]
    members: list[_Watched]

    def repeats_for(self, calls: int) -> int:
        return math.ceil(calls / len(self.members))

    def batches(self, test: DriftTest) -> list[int]:
        """The calls of the first pass between its looks. The first look sees at least half of the traces."""
        first = max(test.first_calls, math.ceil(len(self.members) / 2), min(len(self.members), 2))
        step = math.ceil(first / 3)
        return [first, *[step] * math.ceil((test.most_first_calls - first) / step)]

    def in_turn(self) -> Iterator[_Watched]:
        """Its traces without end. Leniency shows most on the lowest failing ones, and others come in no set pattern."""
        mixed = sorted(self.members, key=lambda each: fingerprint([each.case.id, each.trace.draw]))
        return cycle(mixed if self.name == "passing" else sorted(mixed, key=lambda each: min(each.before)))

    def scores(self) -> tuple[list[list[float]], list[list[float]]]:
        """Then and now, of the traces that have been scored again."""
        scored = [each for each in self.members if each.after]
        return [each.before for each in scored], [each.after for each in scored]


async def freeze(
    score: Scorer, cases: Sequence[Case], candidates: Sequence[FrozenTrace], policy: Policy | None = None
) -> list[FrozenTrace]:
    """The candidates with their judges' scores: one each, and as many more on a sample as the judge's noise needs."""
    by_id = {case.id: case for case in cases}
    # What is scored now must be what is read back from the file later.
    clean = map(current_redactor().record, candidates)
    traces = [replace(trace, case_fingerprint=by_id[trace.case_id].fingerprint) for trace in clean]
    watched = [
        [_Watched(name, by_id[trace.case_id], trace, []) for name in by_id[trace.case_id].judge_names]
        for trace in traces
    ]
    everyone = [each for judges in watched for each in judges]
    await finish_all(_top_up(score, each, 1) for each in everyone)
    groups = _groups(each for each in everyone if each.before)
    await finish_all(_fill(score, group, FEWEST_FROZEN_CALLS) for group in groups)
    tests = _tests(groups, policy or Policy())
    await finish_all(_fill(score, group, test.frozen_calls) for group, test in zip(groups, tests, strict=True))
    for each in everyone:
        # A failing trace may be beyond the judge, which never saw it. A passing one it has already scored.
        if each.trace.passed and each.fault and len(each.before) <= each.calls / 2:
            raise Unavailable(f'{each.judge} could not score the frozen trace of "{each.case.id}": {each.fault}')
    return [
        replace(trace, scores={each.judge: each.before for each in judges if each.before})
        for trace, judges in zip(traces, watched, strict=True)
    ]


async def check_canary(
    score: Scorer, cases: Sequence[Case], frozen: Iterable[FrozenTrace], policy: Policy, names: Collection[str]
) -> tuple[list[CanaryGroup], list[Finding]]:
    """Score the frozen traces again. Drift is left for the policy to report; the findings are about the canary."""
    groups = _watched_groups(cases, frozen, names)
    tests = _tests(groups, policy)
    results = await finish_all(_check(score, group, test) for group, test in zip(groups, tests, strict=True))
    members = {name: [each for group in groups if group.judge == name for each in group.members] for name in names}
    findings = [*_outages(members, policy), *_blind_spots(members, policy), *_narrow_margins(groups, tests)]
    return [result for result in results if result], findings


def canary_calls(
    cases: Sequence[Case], frozen: Iterable[FrozenTrace], policy: Policy, names: Collection[str]
) -> tuple[int, int]:
    """The least and the most calls that `check_canary` makes, retries aside."""
    groups = _watched_groups(cases, frozen, names)
    least = most = 0
    for group, test in zip(groups, _tests(groups, policy), strict=True):
        least += group.batches(test)[0]
        most += sum(group.batches(test)) + len(group.members) * group.repeats_for(test.second_calls)
    return least, most


def current_frozen(cases: Sequence[Case], frozen: Iterable[FrozenTrace]) -> list[tuple[Case, FrozenTrace]]:
    """Without those whose case is gone or edited: the judge would rightly score them differently now."""
    by_id = {case.id: case for case in cases}
    pairs = ((by_id[trace.case_id], trace) for trace in frozen if trace.case_id in by_id)
    return [(case, trace) for case, trace in pairs if trace.case_fingerprint in (None, case.fingerprint)]


def _watched_groups(cases: Sequence[Case], frozen: Iterable[FrozenTrace], names: Collection[str]) -> list[_Group]:
    return _groups(
        _Watched(name, case, trace, trace.scores[name])
        for case, trace in (current_frozen(cases, frozen) if names else ())
        for name in case.judge_names
        if name in names and trace.scores.get(name)
    )


def _groups(watched: Iterable[_Watched]) -> list[_Group]:
    members: defaultdict[tuple[str, bool], list[_Watched]] = defaultdict(list)
    for each in watched:
        members[each.judge, each.trace.passed].append(each)
    return [
        _Group(judge, "passing" if passed else "failing", _sample(members[judge, passed]))
        for judge in sorted({judge for judge, _ in members})
        for passed in (True, False)
        if (judge, passed) in members
    ]


def _sample(members: list[_Watched]) -> list[_Watched]:
    """Those with repeated scores, else those that every pull request runs, spread evenly over the suite."""
    repeated = [each for each in members if len(each.before) > 1]
    pool = repeated or [each for each in members if each.case.tier == "pr"] or members
    size = min(len(pool), MOST_TRACES)
    return [pool[index * len(pool) // size] for index in range(size)]


def _tests(groups: list[_Group], policy: Policy) -> list[DriftTest]:
    def test(group: _Group) -> DriftTest:
        siblings = [other for other in groups if other.judge == group.judge and other is not group]
        return DriftTest.of(
            [each.before for each in group.members],
            other_scores=[each.before for sibling in siblings for each in sibling.members],
            margin=policy.rule(group.judge).margin,
            groups=len(groups),
        )

    return [test(group) for group in groups]


async def _fill(score: Scorer, group: _Group, calls: int) -> None:
    await finish_all(_top_up(score, each, group.repeats_for(calls)) for each in group.members)


async def _top_up(score: Scorer, watched: _Watched, repeats: int) -> None:
    watched.before += await watched.rescore(score, repeats - watched.calls)


async def _check(score: Scorer, group: _Group, test: DriftTest) -> CanaryGroup | None:
    """None if the judge could score none of the group."""
    suspected = await _first_pass(score, group, test)
    if suspected:
        used = max(each.calls for each in group.members)
        for each in group.members:
            each.after, each.calls = [], used
        await _score_again(score, dict.fromkeys(group.members, group.repeats_for(test.second_calls)))
    before, after = group.scores()
    if not after:
        return None
    shift = test.measure(before, after)
    # Both means are stated for the whole group, so that runs which stopped at different traces can be compared.
    whole = fmean(fmean(each.before) for each in group.members)
    return CanaryGroup(
        judge=group.judge,
        group=group.name,
        traces=len(after),
        before=whole,
        after=min(1.0, max(0.0, shift.after + (whole - shift.before))),
        standard_error=shift.standard_error,
        margin=test.margin,
        drifted=suspected and test.confirms(shift),
    )


async def _first_pass(score: Scorer, group: _Group, test: DriftTest) -> bool:
    """Whether the judge is suspected. It stops as soon as it is sure either way."""
    traces, ratio = group.in_turn(), 0.0
    for calls in group.batches(test):
        await _score_again(score, Counter(islice(traces, calls)))
        if any(each.fault for each in group.members):  # The finding says how many traces are beyond the judge.
            await _score_again(score, {each: 1 for each in group.members if not each.calls})
        before, after = group.scores()
        if not after:
            return False
        if test.is_sure(ratio := test.likelihood_ratio(before, after)):
            break
    return ratio > 0


async def _score_again(score: Scorer, repeats: Mapping[_Watched, int]) -> None:
    scores = await finish_all(each.rescore(score, count) for each, count in repeats.items())
    for each, new in zip(repeats, scores, strict=True):
        each.after += new


def _outages(members: Mapping[str, list[_Watched]], policy: Policy) -> Iterator[Finding]:
    for name, own in members.items():
        if unscored := [each for each in own if each.calls and not each.after]:
            yield Finding(
                code="canary_unscored",
                level="warning" if policy.rule(name).on_miss == "warn" else "error",
                message=f"{name} could not score {len(unscored)} of {len(own)} frozen traces: {unscored[0].fault}",
                remedy="Check the judge and run again. If it can never score them, run `evalkit baseline`.",
            )


def _blind_spots(members: Mapping[str, list[_Watched]], policy: Policy) -> Iterator[Finding]:
    if unwatched := [name for name, own in members.items() if not own]:
        message = f"There are no frozen scores for {', '.join(unwatched)}, so drift would go unseen."
        yield Finding(code="canary_missing", level="warning", message=message, remedy="Run `evalkit baseline`.")
    lowest = {name: min(min(each.before) for each in own) for name, own in members.items() if own}
    if all_pass := [name for name, score in lowest.items() if reaches(score, policy.rule(name).pass_at)]:
        message = f"No frozen trace fails {' or '.join(all_pass)}, so a turn to passing everything could go unseen."
        yield Finding(code="canary_all_passing", level="note", message=message)


def _narrow_margins(groups: list[_Group], tests: list[DriftTest]) -> Iterator[Finding]:
    by_reach = sorted(zip(groups, tests, strict=True), key=lambda pair: pair[1].catches)
    costly = {group.judge: test for group, test in by_reach if test.second_calls > MOST_CALLS / 2}
    for name, test in costly.items():
        message = (
            f"{name} is noisy for its margin of {test.margin:g}: the canary needs {test.first_calls} calls or more "
            f"for a group of frozen traces, and is sure of a shift only from {test.catches:.2f}."
        )
        yield Finding(
            code="canary_noisy", level="note", message=message, remedy="Run `evalkit noise` for a margin that fits."
        )
