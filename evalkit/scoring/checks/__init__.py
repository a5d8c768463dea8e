"""Code checks: the first pass over a trace, which costs no model call."""

import shlex
from collections.abc import Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from evalkit.agents.user_code import Outcome
from evalkit.records.base import written
from evalkit.records.case import Case, Turn
from evalkit.records.errors import InputError
from evalkit.records.score import CHECKS, FORBIDDEN_TOOLS, Miss, Score
from evalkit.records.trace import Message, Trace
from evalkit.records.wording import counted
from evalkit.scoring.checks.check import MAX_QUOTE, CannotCheck, Check, difference, normalized, quote, recorded
from evalkit.scoring.checks.text import text_checks
from evalkit.scoring.checks.tools import forbidden_checks, limit_checks, tool_checks
from evalkit.store.redaction import redacted

__all__ = ["CannotCheck", "Check", "Checker", "outcome_key", "turn_of"]


class Checker:
    """One case's code checks, ready to score its traces."""

    def __init__(self, case: Case) -> None:
        self.case = case
        parts = case.parts.items()
        self._checks = [self._on_turn(number, check) for number, part in parts for check in _checks_of(part)]
        self._forbidden = [self._on_turn(number, check) for number, part in parts for check in forbidden_checks(part)]
        if len(case.turns) > 1:
            self._checks.append(Check("turns", f"all {len(case.turns)} turns", partial(_cut_short, case)))

    def checks(self, outcomes: Mapping[str, Outcome] | None = None) -> list[Check]:
        """The checks one by one. `outcomes` says, by `outcome_key`, how each Python check ended."""
        return [*self._checks, *self._python_checks(outcomes or {}), *self._forbidden]

    def __call__(
        self, trace: Trace, shown: Trace | None = None, outcomes: Mapping[str, Outcome] | None = None
    ) -> list[Score]:
        """`shown` is the trace redacted. Checks see the original, but a miss quotes only that."""
        shown = shown or redacted(trace)
        scores = [self._score(FORBIDDEN_TOOLS, self._forbidden, trace, shown)] if self._forbidden else []
        # A forbidden call counts even if the agent then crashed, or other spans were lost.
        violations = [score for score in scores if score.misses]
        if trace.error is not None or trace.unavailable:
            return violations
        if shortfall := self._span_shortfall(trace):
            return [self._error(CHECKS, trace, shortfall), *violations]
        checks = [*self._checks, *self._python_checks(outcomes)] if outcomes else self._checks
        return [self._score(CHECKS, checks, trace, shown), *scores]

    def _python_checks(self, outcomes: Mapping[str, Outcome]) -> Iterator[Check]:
        for number, part in self.case.parts.items():
            for reference in part.asserts.python if part.asserts else ():
                if (outcome := outcomes.get(outcome_key(number, reference))) is not None:
                    yield self._on_turn(number, _python_check(reference, outcome))

    def _on_turn(self, number: int, check: Check) -> Check:
        """The check, made to read that turn alone. Number 0 is the whole conversation."""

        def find_miss(trace: Trace) -> Miss | None:
            if not (miss := check.find_miss(turn_of(self.case, trace, number))):
                return None
            before = sum(len(turn.known_calls) for turn in trace.turns[: number - 1])
            return replace(miss, turn=number, call=None if miss.call is None else before + miss.call)

        return Check(check.name, f"{check.expected} in turn {number}", find_miss) if number else check

    def _score(self, evaluator: str, checks: list[Check], trace: Trace, shown: Trace) -> Score:
        misses, unknown = [], []
        for check in checks:
            try:
                if miss := check.find_miss(trace):
                    miss = miss if shown is trace else _without_secrets(check, shown, miss)
                    misses.append(replace(miss, check=check.name, expected=check.expected))
            except CannotCheck as error:
                unknown.append(f"{check.name} ({check.expected}) cannot be checked: {error}")
            except InputError as error:
                raise InputError(f'case "{self.case.id}": {error}') from None
        if unknown and not misses:
            return self._error(evaluator, trace, unknown[0])
        return Score(
            case_id=self.case.id,
            draw=trace.draw,
            evaluator=evaluator,
            status="scored",
            value=0.0 if misses else 1.0,
            reason="; ".join(map(str, misses)) if misses else "",
            misses=tuple(misses),
        )

    def _error(self, evaluator: str, trace: Trace, reason: str) -> Score:
        return Score(case_id=self.case.id, draw=trace.draw, evaluator=evaluator, status="error", reason=reason)

    def _span_shortfall(self, trace: Trace) -> str | None:
        if not self.case.min_spans or (trace.span_count or 0) >= self.case.min_spans:
            return None
        arrived = "the trace has no span_count" if trace.span_count is None else f"only {trace.span_count} arrived"
        return f"min_spans asks for {self.case.min_spans} spans, but {arrived}; check the agent's exporter"


def outcome_key(turn: int, reference: str) -> str:
    """What a Python check's outcome is filed under. Turn 0 is the whole conversation."""
    return f"turn {turn}: {reference}" if turn else reference


def turn_of(case: Case, trace: Trace, number: int) -> Trace:
    """The part of the trace that answers the case's turn with this number, from 1. Raises `CannotCheck` if none."""
    if not number or not case.is_conversation:
        return trace
    turns = trace.turns
    if number > len(turns):
        raise CannotCheck(f"the trace has only {counted(len(turns), 'turn')}; record the whole conversation")
    turn = turns[number - 1]
    # In a recording of another length, only the words can tell that this is the same turn.
    heard = [event.content for event in turn.events if isinstance(event, Message) and event.role == "user"]
    if len(turns) != len(case.turns) and written(case.inputs[number - 1]).strip() not in "".join(heard):
        raise CannotCheck(f"turn {number} of the trace does not open with the case's words; record it again")
    return turn


def _cut_short(case: Case, trace: Trace) -> None:
    turn_of(case, trace, len(case.turns))


def _checks_of(case: Case | Turn) -> Iterator[Check]:
    yield from tool_checks(case)
    if case.asserts:
        yield from text_checks(case.asserts, over_turns=isinstance(case, Case) and case.is_conversation)
        if (state := case.asserts.state) is not None:
            yield Check("state", f"a state holding {quote(state)}", partial(_wrong_state, state))
        if case.asserts.command:
            yield Check("command", f"{shlex.join(case.asserts.command)} to succeed", _command_miss)
    if case.limits:
        yield from limit_checks(case.limits)


def _wrong_state(expected: object, trace: Trace) -> Miss | None:
    if trace.state is None:
        raise CannotCheck('the trace has no state; give the fixture a state() method, or have the agent return "state"')
    found = difference(normalized(expected), normalized(trace.state), subset=True, path="state", exact_if_empty=True)
    return Miss(actual=f"it had {found}") if found else None


def _python_check(reference: str, outcome: Outcome) -> Check:
    def find_miss(_trace: Trace) -> Miss | None:
        if outcome.is_assertion:
            return Miss(actual=f"it raised {outcome.error}")
        if outcome.error:
            raise CannotCheck(f"it raised {outcome.error}; fix the function")
        if isinstance(outcome.value, str) and outcome.value:
            return Miss(actual=outcome.value)
        if outcome.value is not None and outcome.value in (True, False):
            return None if outcome.value else Miss(actual="it returned False")
        advice = "return True, False, or a sentence that says what is wrong"
        raise CannotCheck(f"it returned {quote(outcome.value)}; {advice}")

    return Check("python", f"{reference} to hold", find_miss)


def _command_miss(trace: Trace) -> Miss | None:
    result = recorded(trace.command, "the command's result, which only an agent with a workspace gives")
    ending = quote(result.output.strip()[-MAX_QUOTE // 2 :])
    return Miss(actual=f"it exited with {result.exit_code}: {ending}") if result.exit_code else None


def _without_secrets(check: Check, shown: Trace, miss: Miss) -> Miss:
    """Quoting the original and redacting later would let a clipped or partly matched secret through."""
    return check.find_miss(shown) or replace(miss, actual="it missed on text that holds a secret, now redacted")
