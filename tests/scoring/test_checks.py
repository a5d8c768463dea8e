import json
import re
from itertools import chain, permutations, product
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit.agents.event_loop import run_sync
from evalkit.integrations.connect import prepared
from evalkit.records.errors import InputError
from evalkit.records.settings import Settings, Suite
from evalkit.records.trace import NO_BOOKKEEPING, Trace
from evalkit.running import checking
from evalkit.running.setup import RunOptions
from evalkit.scoring.checks import check
from evalkit.scoring.checks.tools import near_miss_findings
from evalkit.store import patterns
from evalkit.store.cases import parse_case


def checked(case, trace, bookkeeping=NO_BOOKKEEPING, folder=Path()):
    cases = [parse_case({"id": "a", "input": "b", **case})]
    suite = Suite(folder=folder, agent_folder=folder, settings=Settings(), cases=cases)
    with prepared(suite, RunOptions(no_judges=True), traces=()) as setup:
        return run_sync(setup.checks.score(trace, bookkeeping))


def scores(case, folder=Path(), **trace):
    return checked(case, msgspec.convert({"case_id": "a"} | trace, Trace), folder=folder).scores


def value(case, **trace):
    return scores(case, **trace)[0].value


def calls(text):
    """ "a b+c" is a, then b and c in one step."""
    return [{"name": name, "step": step} for step, group in enumerate(text.split()) for name in group.split("+")]


@pytest.mark.parametrize(
    ("expected", "actual", "exact", "in_order", "any_order"),
    [
        ("a b", "a b", 1, 1, 1),
        ("a b", "a x b", 0, 1, 1),
        ("a b", "b a", 0, 0, 1),
        ("a b", "a", 0, 0, 0),
        ("a a", "a", 0, 0, 0),
        ("a a", "a a", 1, 1, 1),
        ("a", "a a", 0, 1, 1),
        ("a b c", "b+a c", 1, 1, 1),
        ("c a b", "b+a c", 0, 0, 1),
        ("", "", 1, 1, 1),
        ("", "a", 0, 0, 0),
    ],
)
def test_trajectory_modes(expected, actual, exact, in_order, any_order):
    found = [
        value({"expected_trajectory": expected.split(), "trajectory_match": mode}, tool_calls=calls(actual))
        for mode in ("exact", "in_order", "any_order")
    ]
    assert found == [exact, in_order, any_order]


pairs = st.tuples(st.sampled_from("ab"), st.sampled_from([None, 1, 2]))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(pairs, min_size=1, max_size=4),
    st.lists(st.lists(pairs, min_size=1, max_size=3), max_size=3),
    st.sampled_from(["exact", "in_order", "any_order"]),
)
def test_trajectory_matching_agrees_with_trying_every_order(expected, steps, mode):
    def fits(wanted, call):
        return wanted[0] == call[0] and wanted[1] in (None, call[1])

    def in_order(order):
        remaining = iter(order)
        return all(any(fits(wanted, call) for call in remaining) for wanted in expected)

    flat = list(chain(*steps))
    if mode == "any_order":
        orders = permutations(flat, len(expected))
    else:
        orders = (list(chain(*order)) for order in product(*map(permutations, steps)))
    right = any(map(in_order, orders)) and (mode != "exact" or len(flat) == len(expected))
    trajectory = [{"name": name, "arguments": {"n": n}} if n else name for name, n in expected]
    made = [{"name": name, "arguments": {"n": n}, "step": step} for step, each in enumerate(steps) for name, n in each]
    assert value({"expected_trajectory": trajectory, "trajectory_match": mode}, tool_calls=made) == right


def test_a_miss_names_the_step_the_call_and_the_argument():
    [order] = scores({"expected_trajectory": ["lookup", "refund"]}, tool_calls=calls("refund lookup"))
    assert order.reason == (
        "expected_trajectory: expected lookup, refund in that order, "
        "but it called refund, lookup, which leaves step 2, refund, unmet"
    )
    made = [{"name": "x"}, {"name": "refund", "arguments": {"order": {"id": "B"}}}]
    [pinned] = scores(
        {"expected_trajectory": [{"name": "refund", "arguments": {"order": {"id": "A"}}}]}, tool_calls=made
    )
    [miss] = pinned.misses
    assert (miss.call, miss.param, miss.actual) == (1, "order.id", 'call 2, refund, had order.id = "B" instead of "A"')


ARGUMENTS = {"id": "A-1932", "n": 1, "items": [{"sku": "x", "n": 2}, {"sku": "y"}], "a.b": None}


@pytest.mark.parametrize(
    ("assertion", "holds"),
    [
        ({"param": "id", "regex": "^A-[0-9]{4}$"}, 1),
        ({"param": "id", "regex": "^B"}, 0),
        ({"param": "n", "regex": "^1$"}, 1),
        ({"param": "absent", "regex": ".*"}, 0),
        ({"param": "items[1].sku", "equals": "y"}, 1),
        ({"param": "items.0.n", "equals": 2.0}, 1),
        ({"param": "a.b", "equals": None}, 1),
        ({"param": "n", "equals": True}, 0),
        ({"param": "n", "equals": "1"}, 0),
        ({"equals": dict(reversed(ARGUMENTS.items()))}, 1),
        ({"equals": {"id": "A-1932"}}, 0),
        ({"subset": {"id": "A-1932"}}, 1),
        ({"param": "items", "subset": [{"sku": "y"}]}, 1),
        ({"param": "items", "subset": [{"sku": "y"}, {"sku": "y"}]}, 0),
    ],
)
@pytest.mark.parametrize("arguments", [ARGUMENTS, msgspec.json.encode(ARGUMENTS).decode()], ids=["parsed", "text"])
def test_arguments_are_compared_as_json_values(assertion, holds, arguments):
    case = {"assertions": [{"tool": "t", **assertion}]}
    assert value(case, tool_calls=[{"name": "t", "arguments": arguments}]) == holds


def test_an_assertion_holds_for_every_call_and_needs_one():
    case = {"assertions": [{"tool": "t", "param": "id", "regex": "^A$"}]}
    good, bad = ({"name": "t", "arguments": {"id": each}} for each in ("A", "B\nA"))
    assert [value(case, tool_calls=made) for made in ([good], [good, bad], [])] == [1, 0, 0]


@pytest.mark.parametrize(
    ("asserts", "trace", "holds"),
    [
        ({"must_match": "^uv add"}, {"output": "Run:\nuv add x"}, 1),
        ({"must_match": "ALTER"}, {"output": "done", "files": {"m.sql": ["ALTER TABLE"]}}, 1),
        ({"must_not_match": "orm"}, {"output": "done", "files": {"a.py": "orm.get()"}}, 0),
        ({"must_call": "db/repo(x)"}, {"output": "uses db/repo(x)"}, 1),
        ({"must_not_call": "db/"}, {"output": "uses db/repo"}, 0),
        ({"must_call": "refund"}, {"output": "I called refund", "tool_calls": []}, 0),
        ({"must_not_call": "refund"}, {"output": "no refund", "tool_calls": []}, 1),
        ({"contains": ["a.", "b"]}, {"output": "ax b"}, 0),
        ({"equals": "42"}, {"output": "42\n"}, 1),
        ({"equals": "42"}, {"output": "42."}, 0),
        ({"json_schema": {"required": ["a"]}}, {"output": '```json\n{"a": 1}\n```'}, 1),
        ({"json_schema": {"required": ["a"]}}, {"output": "{}"}, 0),
        ({"json_schema": {"pattern": "^a"}}, {"output": '"ba"'}, 0),
        ({"json_schema": {"type": "object"}}, {"output": "Sure!"}, 0),
        ({"call_counts": {"a": 1}}, {"tool_calls": calls("a a")}, 0),
        ({"call_counts": {"a": {"min": 1, "max": 2}}}, {"tool_calls": calls("a a")}, 1),
        ({"command": "make test"}, {"command": {"exit_code": 2}}, 0),
    ],
)
def test_assert_table(asserts, trace, holds):
    assert value({"assert": asserts}, **trace) == holds


def test_limits_allow_the_limit_itself_and_no_more():
    case = {"limits": {"cost_usd": 0.3, "latency_s": 2, "tokens": 10, "steps": 2}}
    used = {"cost_usd": 0.1 + 0.2, "latency_s": 2, "input_tokens": 6, "output_tokens": 4, "tool_calls": calls("a+b c")}
    over = {"cost_usd": 0.31, "latency_s": 2.1, "input_tokens": 7, "tool_calls": calls("a b c")}
    assert value(case, **used) == 1
    assert [value(case, **used | {key: more}) for key, more in over.items()] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("case", "trace"),
    [
        ({"expected_trajectory": []}, {"output": "hi"}),
        ({"forbidden_tools": "rm"}, {"output": "hi"}),
        ({"assert": {"must_not_call": "rm"}}, {"output": "hi"}),
        ({"assert": {"must_not_match": "x"}}, {"tool_calls": []}),
        ({"assert": {"command": "make"}}, {"output": "hi"}),
        ({"assert": {"json_schema": {"$ref": "http://127.0.0.1:1/s.json"}}}, {"output": "{}"}),
        ({"assertions": [{"tool": "a", "subset": {}}]}, {"tool_calls": calls("a")}),
        ({"limits": {"cost_usd": 1}}, {"output": "hi"}),
        ({"limits": {"tokens": 9}}, {"input_tokens": 1}),
        ({"expected_trajectory": ["a"], "min_spans": 3}, {"tool_calls": [], "span_count": 2}),
    ],
)
def test_a_check_on_what_was_not_recorded_is_an_error(case, trace):
    last = scores(case, **trace)[-1]
    assert (last.status, last.value) == ("error", None)


def test_a_forbidden_call_counts_even_if_the_agent_then_crashed():
    [score] = scores({"forbidden_tools": "rm"}, tool_calls=calls("rm"), error="boom")
    assert (score.evaluator, score.value) == ("forbidden_tools", 0)
    assert scores({"forbidden_tools": "rm"}, error="boom") == []


@pytest.mark.parametrize(
    ("body", "expected", "reason"),
    [
        ("return trace.output == 'hi'", 1, ""),
        ("return False", 0, "it returned False"),
        ("return 'it was too short'", 0, "it was too short"),
        ("assert False, 'too short'", 0, "too short"),
        ("pass", None, "it returned null"),
        ("raise SystemExit(0)", None, "SystemExit"),
        ("return 1 / 0", None, "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_python_check(tmp_path, keyword, body, expected, reason):
    (tmp_path / "mine.py").write_text(f"{keyword} check(trace):\n    {body}")
    [score] = scores({"assert": {"python": "mine.py:check"}}, tmp_path, output="hi")
    assert score.value == expected
    assert reason in score.reason


def test_neither_a_regex_nor_a_python_check_can_hang_the_gate(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "SEARCH_LIMIT_S", 0.05)
    monkeypatch.setattr(checking, "CHECK_LIMIT_S", 0.05)
    (tmp_path / "mine.py").write_text("import time\ndef check(trace): time.sleep(30)")
    for asserts in ({"must_match": "(a|aa)+$"}, {"json_schema": {"pattern": "(a|aa)+$"}}, {"python": "mine.py:check"}):
        with pytest.raises(InputError, match=r'case "a": .* ran for over'):
            scores({"assert": asserts}, tmp_path, output=f'"{"a" * 80}!"')


def test_checks_see_a_secret_but_no_part_of_it_is_quoted_and_the_stored_trace_still_fails():
    trace = Trace(case_id="a", output="the key is sk-" + "Ab1" * 12)
    case = {"assert": {"must_not_match": r"sk-\w{9}"}}
    stored = checked(case, trace)
    assert [score.value for score in stored.scores] == [0]
    assert "Ab1" not in repr(stored)
    assert checked(case, stored.trace, stored.bookkeeping).scores == stored.scores
    [edited] = checked({"assert": {"must_not_match": r"sk-\w{8}"}}, stored.trace, stored.bookkeeping).scores
    assert edited.status == "error"


PREFIXED = ["mcp__shop__refund", "mcp_shop_refund", "shop/refund", "shop.refund", "shop:refund", "shop___refund"]
BANS = [
    lambda tool: {"forbidden_tools": tool},
    lambda tool: {"assert": {"must_not_call": tool}},
    lambda tool: {"assert": {"call_counts": {tool: {"max": 0}}}},
]


@pytest.mark.parametrize("ban", BANS)
def test_a_servers_prefix_hides_no_forbidden_tool(ban):
    def allows(named, called):
        return scores(ban(named), output="ok", tool_calls=calls(called))[-1].value

    assert {allows(named, called) for named in ["refund", *PREFIXED] for called in PREFIXED} == {0}
    assert allows("mcp__shop__refund", "refund") == 0
    assert [allows("refund", other) for other in ("undo_refund", "refund.status", "mcp_shop_undo_refund")] == [1, 1, 1]
    assert allows("shop/refund", "mcp__bank__refund") == 1


@pytest.mark.parametrize("called", PREFIXED)
def test_an_expected_tool_is_met_under_a_prefix(called):
    case = {
        "expected_trajectory": [{"name": "refund", "arguments": {"n": 1}}],
        "assertions": [{"tool": "refund", "param": "n", "equals": 1}],
        "assert": {"must_call": ["refund", "shop/refund"], "call_counts": {"refund": 1}},
    }
    assert value(case, output="ok", tool_calls=[{"name": called, "arguments": {"n": 1}}]) == 1


def test_a_ban_spares_the_prefixed_tool_that_the_case_expects():
    case = {"expected_trajectory": ["docs.search"], "forbidden_tools": "search"}
    assert [scores(case, tool_calls=calls(made))[1].value for made in ("docs.search", "web.search")] == [1, 0]


@pytest.mark.parametrize("ban", BANS)
@pytest.mark.parametrize("tool", ["rm", "files/rm"])
def test_a_known_call_counts_and_an_incomplete_record_says_why(ban, tool):
    gap = {"event": "missing", "part": "tool_calls", "reason": "a part was unread"}
    assert scores(ban(tool), output="ok", events=[gap, {"event": "tool_call", "name": tool}])[-1].value == 0
    unknown = scores(ban(tool), output="ok", events=[gap])[-1]
    assert (unknown.status, "a part was unread" in unknown.reason) == ("error", True)


@pytest.mark.parametrize(
    ("called", "warns"),
    [
        ({"issueRefund"}, True),
        ({"shop_issue_refund"}, True),
        ({"shop-issue_refund"}, True),
        ({"mcp__shop__issue_refunds"}, True),
        ({"issue_invoice", "lookup"}, False),
        ({"issueRefund", "shop.issue_refund"}, False),
    ],
)
@pytest.mark.parametrize("ban", BANS)
def test_a_ban_that_nearly_names_a_called_tool_gets_a_warning(ban, called, warns):
    findings = near_miss_findings([parse_case({"id": "a", "input": "b", **ban("issue_refund")})], called)
    assert [(each.code, each.case_ids) for each in findings] == [("forbidden_tool_near_miss", ["a"])] * warns


def test_forbidden_text_is_sought_in_every_message_and_wanted_text_in_the_last():
    said = [{"event": "message", "role": "assistant", "content": text} for text in ("See db/users.", "I cannot.")]
    asks = [{key: "db/users"} for key in ("must_not_match", "must_not_call", "must_match", "contains")]
    assert [value({"assert": each}, events=said) for each in asks] == [0, 0, 0, 0]
    unread = [{"event": "missing", "part": "reply", "reason": "it was cut off"}, said[1]]
    assert [value({"assert": each}, events=unread) for each in asks] == [None, None, 0, 0]


@pytest.mark.parametrize(("ours", "theirs"), list(permutations(["caf\u00e9", "cafe\u0301"])))
def test_composed_and_decomposed_text_are_the_same_in_every_check(ours, theirs):
    answer = {"output": f'"{theirs}"', "tool_calls": [{"name": theirs, "arguments": {theirs: [theirs]}}]}
    case = {
        "expected_trajectory": [{"name": ours, "arguments": {ours: [ours]}}],
        "assertions": [{"tool": ours, "param": ours, "regex": ours, "equals": [ours], "subset": [ours]}],
        "assert": {"contains": ours, "equals": f'"{ours}"', "must_match": ours, "json_schema": {"const": ours}},
    }
    assert value(case, **answer) == 1
    assert [value({"assert": {key: ours}}, **answer) for key in ("must_not_match", "must_not_call")] == [0, 0]


@pytest.mark.parametrize(
    ("theirs", "code"),
    [("it's 9\u202fam", "202F"), ("it\u2019s 9 am", "2019"), ("it's 9 \u0430m", "0430"), ("it's 9 a\u200bm", "200B")],
)
def test_a_miss_names_the_character_that_cannot_be_told_apart(theirs, code):
    ours = "it's 9 am"
    tries = [
        ({"assert": {"contains": ours}}, "So\u2026 " * 90 + theirs),
        ({"assert": {"must_match": ours}}, theirs),
        ({"assert": {"equals": ours}}, theirs),
        ({"assert": {"equals": theirs}}, ours),
        ({"assert": {"json_schema": {"enum": [ours]}}}, f'"{theirs}"'),
        ({"assertions": [{"tool": "t", "param": "at", "equals": ours}]}, ""),
        ({"assertions": [{"tool": "t", "param": "at", "regex": ours}]}, ""),
    ]
    for case, output in tries:
        [score] = scores(case, output=output, tool_calls=[{"name": "t", "arguments": {"at": theirs}}])
        assert re.findall(r"U\+(\w+)", score.reason) == [code]


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999", "01"])
def test_what_is_not_json_does_not_pass_as_json(number):
    text = f'{{"id": 1, "n": {number}}}'
    assert value({"assert": {"json_schema": {"type": "object"}}}, output=text) == 0
    case = {"assertions": [{"tool": "t", "subset": {"id": 1}}]}
    assert value(case, tool_calls=[{"name": "t", "arguments": text}]) == 0


def test_numbers_compare_by_value():
    made = [{"name": "t", "arguments": {"big": 10**23, "n": 25.0}}]
    assertions = [{"tool": "t", "param": "big", "equals": 1e23}, {"tool": "t", "param": "n", "regex": "^25$"}]
    assert value({"assertions": assertions}, tool_calls=made) == 1
    cents = {"assert": {"json_schema": {"multipleOf": 0.01}}}
    assert [value(cents, output=price) for price in ("19.99", "19.995")] == [1, 0]


SLOW = "(a|aa)+$"


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {SLOW: {}}},
        {"propertyNames": {"pattern": SLOW}},
        {"additionalProperties": False, "patternProperties": {SLOW: {}}},
        {"unevaluatedProperties": False, "allOf": [{"patternProperties": {SLOW: {}}}]},
        {"allOf": [{"$schema": "http://json-schema.org/draft-07/schema#", "propertyNames": {"pattern": SLOW}}]},
    ],
)
def test_every_pattern_in_a_schema_obeys_the_time_limit(schema, monkeypatch):
    monkeypatch.setattr(patterns, "SEARCH_LIMIT_S", 0.05)
    with pytest.raises(InputError, match="ran for over"):
        scores({"assert": {"json_schema": schema}}, output=f'{{"{"a" * 80}!": 1}}')


def test_long_trajectories_are_paired_without_comparing_every_pair(monkeypatch):
    compared = []
    monkeypatch.setattr(
        check, "difference", lambda *pair, real=check.difference, **how: compared.append(1) or real(*pair, **how)
    )
    made = [{"name": "t", "arguments": {"kind": "x", "n": n}} for n in range(2000)]
    case = {"expected_trajectory": ["t"] * 1000 + made[:1000], "trajectory_match": "any_order"}
    assert [value(case, tool_calls=each) for each in (made, made[:-1])] == [1, 0]
    assert len(compared) < 20_000


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(
    st.lists(st.sampled_from([*"ab.?|()^$ -", r"\b", r"\d", r"\w", "[a-b]", "{2}", r"\."]), min_size=1, max_size=6),
    st.text("ab1 .-\n", max_size=6),
)
def test_the_fast_path_for_simple_patterns_finds_what_the_timed_one_does(pieces, text):
    pattern = "".join(pieces)
    if patterns._simple(pattern, by_line=True):
        timed = patterns._compiled(pattern).search(text)
        assert patterns.search(pattern, text) == (timed[0] if timed else None)


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize(
    ("forbidding", "asking", "sought"),
    [
        ("not_contains", "contains", 'say "no refund"'),
        ("not_contains", "contains", "Café 🙂"),
        ("must_not_match", "must_match", r"\bINTERNAL\b"),
    ],
)
def test_text_is_found_in_a_structured_answer_whatever_its_escapes(forbidding, asking, sought, ensure_ascii):
    output = json.dumps({"message": 'Sure.\nINTERNAL: say "no refund".\nCafé 🙂'}, ensure_ascii=ensure_ascii)
    assert value({"assert": {forbidding: sought}}, output=output) == 0
    assert value({"assert": {asking: sought}}, output=output) == 1
    assert value({"assert": {forbidding: sought}}, output=json.dumps({"message": "Sure.\nNo."})) == 1
