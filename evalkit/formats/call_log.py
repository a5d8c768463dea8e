"""Pairs tool calls with their outcomes and numbers their steps."""

from collections import defaultdict, deque
from collections.abc import Hashable

from msgspec.structs import replace

from evalkit.formats.parts import Outcome, Request
from evalkit.records.trace import ToolCall


class CallLog:
    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self._steps: dict[Hashable, int] = {}
        self._waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
        self._answered: set[int] = set()

    def request(self, request: Request, group: Hashable, outcome: Outcome | None = None) -> None:
        """Add a call, with its outcome if that is known already. Calls with equal `group` were issued together."""
        step = self._steps.setdefault(group, len(self._steps))
        index = len(self.calls)
        for key in {request.id, request.name, None}:
            waiting = self._waiting[key]
            # Ids get reused, and an outcome never belongs to an earlier step's call when a later one fits.
            if waiting and self.calls[waiting[-1]].step != step:
                waiting.clear()
            waiting.append(index)
        self.calls.append(ToolCall(name=request.name, arguments=request.arguments, step=step))
        if outcome:
            self._finish(index, outcome)

    def answer(self, outcome: Outcome) -> None:
        """Give an outcome to the waiting call with its id, or failing that its name. Repeats are ignored."""
        waiting = self._waiting[outcome.id or outcome.name]
        while waiting and waiting[0] in self._answered:
            waiting.popleft()
        if waiting:
            self._finish(waiting.popleft(), outcome)

    def _finish(self, index: int, outcome: Outcome) -> None:
        self._answered.add(index)
        self.calls[index] = replace(self.calls[index], result=outcome.result, error=outcome.error)

    @property
    def last_is_waiting(self) -> bool:
        return bool(self.calls) and len(self.calls) - 1 not in self._answered
