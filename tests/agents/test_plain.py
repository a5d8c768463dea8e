import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID

import attrs
import numpy as np
import pytest

from evalkit.agents.plain import plain
from evalkit.agents.replies import trace_from_value
from evalkit.records.trace import Message, ToolCall, Trace


@dataclass
class Order:
    total: Decimal


@attrs.define
class Item:
    name: str


class Broken:
    def __str__(self):
        raise RuntimeError


class Markup(str):
    def __str__(self):
        return "other"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Decimal("25.00"), 25),
        (Decimal("0.002"), 0.002),
        (Fraction(1, 4), 0.25),
        ([float("nan"), Decimal("-Infinity"), np.float32("inf")], ["NaN", "-Infinity", "Infinity"]),
        (datetime(2026, 1, 2, 3, tzinfo=UTC), "2026-01-02T03:00:00Z"),
        (timedelta(minutes=1), 60.0),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (PurePosixPath("a/b"), "a/b"),
        ([Enum("Colour", {"RED": "red"}).RED, IntEnum("Level", "LOW").LOW], ["red", 1]),
        ({10, 9, "a"}, [9, 10, "a"]),
        ((b"text", b"\xff"), ["text", "/w=="]),
        ({date(2026, 1, 2): 1, (1, 2): 2, None: 3, 4: 4}, {"2026-01-02": 1, "[1, 2]": 2, "null": 3, "4": 4}),
        ([Order(Decimal("1.5")), Item("pen")], [{"total": 1.5}, {"name": "pen"}]),
        ([np.arange(2), np.bool_(True), np.datetime64("2026-01-02")], [[0, 1], True, "2026-01-02"]),
        (Markup("text"), "text"),
        ("a\ud83d \ud83d\ude00", "a? \U0001f600"),
        ([Broken(), object(), ValueError("no stock")], ["<Broken>", "<object>", "no stock"]),
    ],
    ids=range(17),
)
def test_a_value_that_json_lacks_keeps_its_meaning(value, expected):
    assert json.dumps(plain(value), allow_nan=False) == json.dumps(expected)


def test_a_cycle_is_cut_and_a_repeated_value_is_not():
    shared = [1]
    value = {"a": shared, "b": shared}
    value["self"] = value
    assert plain(value) == {"a": [1], "b": [1], "self": "<circular reference>"}


def test_our_own_trace_comes_through():
    trace = Trace(events=[ToolCall(name="pay", arguments={"amount": 2}), Message(role="assistant", content="Paid.")])
    assert trace_from_value(plain(trace), lambda documents: None) == trace


def test_an_object_of_no_readable_type_is_not_an_answer():
    trace = trace_from_value(plain(word for word in "ab"), lambda documents: None)
    assert trace.output is None and "returned generator" in trace.error
