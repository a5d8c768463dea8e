"""The traces that may deserve a case, ranked and listed for the terminal."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from evalkit.discover.groups import Group, turns
from evalkit.discover.symptoms import SEVERITY, Check, Examiner, Symptom, disagreement, gravest_check
from evalkit.records.base import Count, Positive, Record
from evalkit.records.trace import Trace
from evalkit.records.wording import counted, log_line, shorten

FINDS_FILE = "finds.jsonl"
SHOWN = 10

NOT_COVERED = "Nothing looks wrong, but no case is like it."


class Find(Record, frozen=True, kw_only=True):
    """A `trace` that may deserve a case, with its prompt. It stands for `similar` traces.

    `weight` is proposed for its case, and `check` holds the keys that would make the case fail for the fault found.
    """

    trace: Trace
    reasons: list[str] = []
    similar: Count = 1
    weight: Positive = 1.0
    check: Check | None = None


def finds_text(finds: Sequence[Find], path: Path, *, notebook: Path, parameters: dict[str, str]) -> str:
    """`parameters` are those that the authoring notebook needs in order to find them."""
    if not finds:
        return "Nothing was found."
    lines = []
    for number, find in enumerate(finds[:SHOWN], 1):
        prompt = shorten(log_line(find.trace.prompt or "(no prompt)"), 100)
        lines.append(f"{number:2}. {prompt}" + f"  [x{find.similar:,}]" * (find.similar > 1))
        lines += [f"      {shorten(log_line(reason), 200)}" for reason in find.reasons]
    settings = " and ".join(f"{name} = {value!r}" for name, value in parameters.items())
    return "\n".join(
        [
            *lines,
            "",
            f"Wrote {counted(len(finds), 'find')} to {path}",
            f"To make cases of them: jupyter lab {shlex.quote(str(notebook))}",
            *([f"and in its first cell set {settings}"] if settings else []),
        ]
    )


class _Suspect(NamedTuple):
    """A group's worst trace. `counts` says how many of the group's traces have each kind of symptom."""

    group: Group
    trace: Trace
    symptoms: list[Symptom]
    counts: Counter[str]


def ranked_finds(groups: Sequence[Group], examiner: Examiner) -> list[Find]:
    """The gravest first, but each repeat of a cause or an intent counts for less, so that no fault fills the list."""
    suspects = [suspect for group in groups if (suspect := _suspect(group, examiner))]
    suspects.sort(key=lambda suspect: -_gravity(suspect.symptoms))
    same_cause = turns([(suspect.symptoms[0].kind, suspect.symptoms[0].cause) for suspect in suspects])
    same_intent = turns([(suspect.symptoms[0].kind, suspect.group.intent) for suspect in suspects])
    interest = [
        _gravity(suspect.symptoms) / math.sqrt(1 + causes + intents / 4)
        for suspect, causes, intents in zip(suspects, same_cause, same_intent, strict=True)
    ]
    ranked = [suspects[index] for index in sorted(range(len(suspects)), key=lambda index: -interest[index])]
    finds = [_find(each.group, each.trace, list(_reasons(each)), gravest_check(each.symptoms)) for each in ranked]
    return [*finds, *_uncovered(groups, {suspect.group for suspect in suspects})]


def _suspect(group: Group, examiner: Examiner) -> _Suspect | None:
    each = [list(examiner.symptoms(trace, group.scores.get(at, ()))) for at, trace in enumerate(group.traces)]
    worst = max(range(len(each)), key=lambda at: _gravity(each[at]))
    trace, symptoms = group.traces[worst], list(each[worst])
    if split := disagreement(group.traces):
        trace = trace if symptoms else split[0]
        symptoms += [split[1]] if split[0].prompt == trace.prompt else []
    symptoms.sort(key=lambda symptom: -SEVERITY[symptom.kind])
    counts = Counter(kind for found in each for kind in {symptom.kind for symptom in found})
    if len(group.scores) < len(each):
        del counts["low score"]  # the other traces were not judged
    return _Suspect(group, trace, symptoms, counts) if symptoms else None


def _gravity(symptoms: list[Symptom]) -> float:
    severities = [SEVERITY[symptom.kind] for symptom in symptoms]
    return max(severities, default=0) + sum(severities) / 10


def _reasons(suspect: _Suspect) -> Iterator[str]:
    yield from (symptom.reason for symptom in suspect.symptoms)
    if len(suspect.group.traces) > 1 and suspect.counts:
        tally = ", ".join(f"{kind} in {suspect.counts[kind]:,}" for kind in SEVERITY if kind in suspect.counts)
        yield f"Of {len(suspect.group.traces):,} such traces: {tally}."
    if suspect.group.near_case:
        yield f'The case "{suspect.group.near_case}" is worded much like it.'


def _uncovered(groups: Sequence[Group], found: set[Group]) -> Iterator[Find]:
    """The largest group of each intent, unless it is near a case or is a find already."""
    for group, turn in zip(groups, turns([group.intent for group in groups]), strict=True):
        if not (turn or group.near_case or group in found) and (trace := group.traces[group.typical]).prompt:
            yield _find(group, trace, [NOT_COVERED])


def _find(group: Group, trace: Trace, reasons: list[str], check: Check | None = None) -> Find:
    """Ten times the traffic adds 1 to the weight, so that a common prompt cannot drown a rare one."""
    weight = round(1 + math.log10(group.size), 1)
    return Find(trace=trace, reasons=reasons, similar=group.size, weight=weight, check=check)
