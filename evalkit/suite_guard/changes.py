"""How two versions of a suite differ in their settings, cases and baseline, and which differences weaken the gate."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, fields, replace

from evalkit.policy.decision import lowered_cases
from evalkit.policy.means import check_mean, means_of
from evalkit.policy.reference import Reference
from evalkit.policy.rules import CAREFUL_DRAWS, Rules
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Asserts, Case, Limits, Turn, named_judges
from evalkit.records.policy import USAGE, Policy
from evalkit.records.run import SuiteChange
from evalkit.records.score import CHECKS
from evalkit.records.settings import AgentSettings, JudgeSettings, Suite
from evalkit.running.saved import PLUMBING

# A baseline or a fixed run with this many draws a case is not thin, whatever it had before.
_AMPLE_DRAWS = 10
_ON_MISS = ("warn", "rerun", "fail", "hard")
_MATCHES = ("any_order", "in_order", "exact")


def suite_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    yield from _rule_changes(old, new)
    yield from _setting_changes(old, new)
    yield from _agent_changes(old, new)
    yield from _judge_changes(old, new)
    yield from _case_changes(old, new)
    yield from _baseline_changes(old, new)


def _differences(old: Struct, new: Struct) -> Iterator[tuple[str, Any, Any]]:
    for field in fields(old):
        before, after = getattr(old, field.name), getattr(new, field.name)
        if before != after:
            yield field.encode_name, before, after


def _moved(name: str, before: object, after: object) -> str:
    return f"{name} went from {'none' if before is None else before} to {'none' if after is None else after}"


def _fell(before: float | None, after: float | None) -> bool:
    """For a lower limit, where having none is the lowest."""
    return before is not None and (after or 0) < before


def _rose(before: float | None, after: float | None) -> bool:
    """For an upper limit, where having none is the highest."""
    return before is not None and (math.inf if after is None else after) > before


def _rule_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    was, now = old.settings.policy, new.settings.policy
    in_use = {CHECKS, *USAGE, *named_judges(old.cases)}
    for name in sorted(was.rules | now.rules):
        could_block = name in in_use and was.rule(name).on_miss != "warn"
        for key, before, after in _differences(was.rule(name), now.rule(name)):
            weakens = could_block and _loosens(name, key, was, now)
            yield SuiteChange(kind="rule", description=_moved(f"rules.{name}.{key}", before, after), weakens=weakens)


def _loosens(name: str, key: str, was: Policy, now: Policy) -> bool:
    if key == "on_miss":
        before, after = ("hard" if policy.is_hard(name) else policy.rule(name).on_miss for policy in (was, now))
        return _ON_MISS.index(after) < _ON_MISS.index(before)
    if key == "floor":
        return _fell(_floor(name, was), _floor(name, now))
    is_looser = _fell if key in ("pass_at", "min_kappa") else _rose
    return is_looser(getattr(was.rule(name), key), getattr(now.rule(name), key))


def _floor(name: str, policy: Policy) -> float | None:
    """A hard rule with no floor holds each trace to its pass mark, so adding a low floor loosens it."""
    rule = policy.rule(name)
    if rule.floor is None and policy.is_hard(name):
        return 1.0 if name == CHECKS else rule.pass_at
    return rule.floor


def _setting_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    for table in ("gate", "run"):
        for key, before, after in _differences(getattr(old.settings, table), getattr(new.settings, table)):
            weakens = _setting_loosens(key, before, after, old.settings.gate.ratchet)
            yield SuiteChange(kind="rule", description=_moved(f"{table}.{key}", before, after), weakens=weakens)


def _setting_loosens(key: str, before: Any, after: Any, ratchet: str) -> bool:
    match key:
        case "ratchet":
            return bool(after != "strict")
        case "false_block_rate":  # Fewer false blocks are bought with more missed regressions.
            return _fell(before, after)
        case "max_attempts" | "held_out":
            return _rose(before, after)
        case "draws":
            auto = CAREFUL_DRAWS if ratchet == "strict" else _AMPLE_DRAWS
            return _fell(min(auto if before == "auto" else before, _AMPLE_DRAWS), auto if after == "auto" else after)
    return False


def _table_changes(table: str, old: Struct, new: Struct) -> Iterator[tuple[str, str]]:
    """Each edited key, and the edit in words, without the values that may hold a secret."""
    for key, before, after in _differences(old, new):
        is_private = key in ("env", "headers", "options", "request")
        yield key, f"{table}.{key} changed" if is_private else _moved(f"{table}.{key}", before, after)


def _agent_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    """The agent is the change's to edit. Its fixture is not, since that gives the state which the checks read."""
    for key, edit in _table_changes("agent", *(suite.settings.agent or AgentSettings() for suite in (old, new))):
        weakens = key == "fixture" and "fixture" in old.scoring_functions.values()
        weakens |= key == "proxy" and not set(new.settings.ignored_in_replay) <= set(old.settings.ignored_in_replay)
        yield SuiteChange(kind="agent", description=edit, weakens=weakens)


def _judge_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    for key, edit in _table_changes("judge", *(suite.settings.judge or JudgeSettings() for suite in (old, new))):
        yield SuiteChange(kind="judge", description=edit, weakens=key not in PLUMBING and bool(named_judges(old.cases)))
    is_used = any(case.user for case in old.cases)
    users = ((suite.settings.simulated_user if is_used else suite.settings.user) for suite in (old, new))
    for key, edit in _table_changes("user", *(user or JudgeSettings() for user in users)):
        yield SuiteChange(kind="judge", description=edit, weakens=key not in PLUMBING and is_used)


def _case_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    remaining = {case.id: case for case in new.cases}
    for before in old.cases:
        after = remaining.pop(before.id, None)
        if after is None:
            yield SuiteChange(kind="case", description=f'case "{before.id}" was removed', weakens=True)
        elif after != before:
            edits = dict(_case_edits(before, after, old.settings.policy))
            description = f'case "{before.id}" was edited ({", ".join(edits)})'
            yield SuiteChange(kind="case", description=description, weakens=not all(edits.values()))
    yield from (SuiteChange(kind="case", description=f'case "{name}" was added', weakens=False) for name in remaining)


def _case_edits(old: Case, new: Case, policy: Policy) -> Iterator[tuple[str, bool]]:
    """Each edited key, and whether the case is surely no easier to pass for it."""
    for key, before, after in _differences(old, new):
        if key == "assert":
            for check, was, now in _differences(before or Asserts(), after or Asserts()):
                is_one_value = check in ("command", "json_schema", "equals")
                yield f"assert.{check}", was == getattr(Asserts(), check) if is_one_value else _only_adds(was, now)
        elif key == "turns" and len(before) == len(after):
            for number, (was, now) in enumerate(zip(before, after, strict=False), 1):
                edits = _case_edits(_as_case(was), _as_case(now), policy)
                yield from ((f"{edit} of turn {number}", is_no_easier) for edit, is_no_easier in edits)
        elif key == "limits":
            for limit, was, now in _differences(before or Limits(), after or Limits()):
                yield f"limits.{limit}", not _rose(was, now)
        elif key == "tier":
            yield f"tier {before} to {after}", after == "pr"
        elif key != "input" or old.prompt == new.prompt:
            yield key, _is_no_easier(key, old, new, policy)


def _as_case(turn: str | Turn) -> Case:
    return Case(id="-", input=turn) if isinstance(turn, str) else Case(id="-", **asdict(turn))


def _is_no_easier(key: str, old: Case, new: Case, policy: Policy) -> bool:
    match key:
        case "tags" | "description":
            return True
        case "input" | "turns" | "user" | "history" | "context":
            return False
        case "critical":
            return new.critical
        case "min_spans":
            return not _fell(old.min_spans, new.min_spans)
        case "reference":
            return not old.judge_names
        case "weight":
            rules = Rules([old], policy)
            return not any(rules.can_block_on_mean(name) for name in rules.uses if name not in USAGE)
        case "trajectory_match":
            stricter = _MATCHES.index(new.trajectory_match) > _MATCHES.index(old.trajectory_match)
            return stricter or not old.expected_trajectory
        case "expected_trajectory" if old.expected_trajectory is not None:
            steps = iter(new.expected_trajectory or [])
            may_grow = bool(old.expected_trajectory) and old.trajectory_match != "exact"
            return may_grow and all(step in steps for step in old.expected_trajectory)
    return _only_adds(getattr(old, key), getattr(new, key))


def _only_adds(before: object, after: object) -> bool:
    if isinstance(before, list) and isinstance(after, list):
        return all(item in after for item in before)
    if isinstance(before, dict) and isinstance(after, dict):
        return all(after.get(key) == value for key, value in before.items())
    return before is None


def _baseline_changes(old: Suite, new: Suite) -> Iterator[SuiteChange]:
    notes: list[str] = []
    if old.baseline != new.baseline:
        notes += _lowered_entries(old, new)
        yield SuiteChange(kind="baseline", description=_baseline_summary(old.baseline, new.baseline), weakens=False)
    elif any(before != after for before, after in zip_longest(old.frozen, new.frozen)):
        yield SuiteChange(kind="baseline", description="frozen.jsonl changed without the baseline", weakens=False)
    judges = named_judges(old.cases) & named_judges(new.cases)
    for name in sorted(judges & _watched_judges(old) - _watched_judges(new)):
        notes.append(f"frozen.jsonl no longer has scores of {name}, so its drift would go unseen")
    yield from (SuiteChange(kind="baseline", description=note, weakens=True) for note in notes)


def _watched_judges(suite: Suite) -> set[str]:
    return {name for trace in suite.frozen for name, scores in trace.scores.items() if scores}


def _baseline_summary(old: Baseline | None, new: Baseline | None) -> str:
    if old is None or new is None:
        return f"the baseline was {'added' if new else 'removed'}"
    reasons = [lowering.reason for lowering in new.lowerings if lowering not in old.lowerings]
    return "the baseline was recorded again" + (f', with --lower "{"; ".join(reasons)}"' if reasons else "")


def _lowered_entries(old: Suite, new: Suite) -> Iterator[str]:
    """Under the old rules. Edited cases are compared too, or a trifling edit would let any entry be lowered."""
    policy = old.settings.policy
    originals = {case.id: case for case in old.cases}
    cases = [case for case in new.cases if case.id in originals]
    entries = {case.id: _restated(old.baseline, originals[case.id], case, policy) for case in cases}
    before = Baseline(cases={case_id: entry for case_id, entry in entries.items() if entry})
    after = Baseline(cases=new.baseline.cases if new.baseline else {})
    rules = Rules(cases, policy)
    was, now = Reference(rules, before), Reference(rules, after)
    lowered = set(lowered_cases(after, before, cases, policy)) if (was.has_entry & now.has_entry).any() else set()
    counts = np.stack([was.totals.passes, was.totals.known, now.totals.passes, now.totals.known], axis=1).tolist()
    means = list(_lowered_means(was, now))
    for case, (old_passes, old_draws, passes, draws) in zip(cases, counts, strict=True):
        entry = f'the baseline of case "{case.id}"'
        if case.id in lowered and passes * old_draws >= old_passes * draws:
            yield from () if means else [f"{entry} has lower judge scores than before"]
        elif case.id in lowered:
            yield f"{entry} was lowered from {old_passes} of {old_draws} to {passes} of {draws}"
        elif 0 < draws < min(old_draws, _AMPLE_DRAWS):
            yield f"{entry} was thinned from {old_draws} draws to {draws}"
        elif old_draws and not draws and case.fingerprint == originals[case.id].fingerprint:
            yield f"{entry} was removed"
        elif not old_draws and passes < draws:
            yield f"{entry} is {passes} of {draws}, where the case had to pass every draw"
    yield from means


def _restated(baseline: Baseline | None, old: Case, new: Case, policy: Policy) -> BaselineEntry | None:
    """The old case's entry as if it were the new one's, with any added judge just satisfied."""
    entry = baseline.cases.get(old.id) if baseline else None
    if entry is None or entry.fingerprint != old.fingerprint:
        return None
    added: dict[str, list[float | None]] = {
        name: [policy.rule(name).pass_at] * len(entry.checks) for name in new.judge_names if name not in old.judge_names
    }
    return replace(entry, fingerprint=new.fingerprint, judges=entry.judges | added)


def _lowered_means(was: Reference, now: Reference) -> Iterator[str]:
    for name in was.blocking_means:
        if check_mean(was, name, now.totals.sums[name]).delta.missed:
            means = means_of(was, name, now.totals.sums[name])
            moved = _moved(f"the baseline's mean {name}", f"{means.baseline.mean:.3g}", f"{means.paired.mean:.3g}")
            yield f"{moved}, which is more than its delta"
