"""A provider is whatever does a judge's scoring: a chat model, a Python function or an outside service."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from evalkit.records.base import Record
from evalkit.records.case import Case
from evalkit.records.trace import ModelCall, Trace


class Grade(Record, frozen=True, kw_only=True):
    """A grade is one reply. Without a `value` it was unusable, `reason` says why, and the judge is asked again."""

    value: float | None
    reason: str = ""
    call: ModelCall = ModelCall()


class CannotGrade(Exception):
    """This trace can get no score however often the judge is asked. Other traces are not affected."""


Grader = Callable[[str, Case, Trace, int], Awaitable[Grade]]


class Provider(Protocol):
    """A provider opens a grader, which makes one call and raises `Unavailable` or `CannotGrade` on a fault."""

    @property
    def model(self) -> str:
        """What reports call it."""

    def definition(self, name: str) -> object:
        """All that decides this judge's scores, as JSON values that are the same on every machine."""

    def problems(self, names: list[str]) -> list[str]:
        """What would stop it from scoring these judges, each with its way out."""

    def open(self) -> AbstractAsyncContextManager[Grader]: ...
