import json
import subprocess
import sys

import pytest

from evalkit.integrations.traces import iter_traces, read_traces, trace_from_documents
from evalkit.records.errors import InputError
from tests.fakes import span_exports as exports

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RESULT = {"type": "result", "subtype": "success", "result": "Hello"}
OWN = {"case_id": "a", "output": "Hello", "tool_calls": []}


def lines(*values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "my traces.jsonl").write_text(text, encoding="utf-8", newline="")
        return read_traces(tmp_path / "my traces.jsonl")

    return read_text


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (json.dumps(CHAT, indent=2), [("", 0)]),
        (lines(*CHAT), [("", 0)]),
        (lines(CHAT, CHAT), [("", 0), ("", 0)]),
        (json.dumps([CHAT, CHAT]), [("", 0), ("", 0)]),
        (lines({"id": "007", "messages": CHAT}, {"task_id": 0, "trial": 1, "traj": CHAT}), [("007", 0), ("0", 1)]),
        (lines({"case_id": "a", "draw": 2, "messages": CHAT, "output": "Hello"}), [("a", 2)]),
        (lines({"case_id": "a", "events": [RESULT]}), [("a", 0)]),
        (lines(*(message | {"case_id": case} for message in CHAT for case in "ab")), [("a", 0), ("b", 0)]),
        (lines({"case_id": "a", "request": {"messages": CHAT[:1]}, "response": CHAT[1]}), [("a", 0)]),
        (lines({"messages": CHAT[:1], "response": {"id": "c-1", "choices": [{"message": CHAT[1]}]}}), [("", 0)]),
        (lines({"custom_id": "a", "response": {"body": {"choices": [{"message": CHAT[1]}]}}}), [("a", 0)]),
        (lines({"case_id": "a", "output": "Hello", "messages": CHAT[:1]}), [("a", 0)]),
        (lines({"id": "chatcmpl-1", "choices": [{"message": CHAT[1]}]}), [("", 0)]),
        (lines({"id": "resp_1", "object": "response", "output": CHAT[1:]}), [("", 0)]),
        ("Loaded cached credentials.\n" + lines(RESULT), [("", 0)]),
        (lines(OWN | {"messages": [{"role": "assistant", "content": "an unknown key"}]}), [("a", 0)]),
    ],
)
def test_each_layout_gives_one_trace_a_run(read, text, labels):
    traces = read(text)
    assert [(trace.case_id, trace.draw) for trace in traces] == labels
    assert {trace.output for trace in traces} == {"Hello"}


def test_record_states_cost_and_a_crash_around_its_messages(read):
    costed = {"id": "a", "messages": CHAT, "usage": {"prompt_tokens": 5}, "cost_usd": 0.25}
    first, second = read(lines(costed, {"id": "b", "messages": [], "error": "crashed"}))
    assert (first.input_tokens, first.cost_usd, second.error, second.tool_calls) == (5, 0.25, "crashed", None)


@pytest.mark.parametrize("rest", [[], [OWN], [{"case_id": "a", "messages": CHAT}]])
def test_a_crash_on_the_first_line_does_not_decide_the_format(read, rest):
    traces = read(lines({"case_id": "b", "error": "crashed"}, *rest))
    assert [(trace.error, trace.output) for trace in traces] == [("crashed", None)] + [(None, "Hello")] * len(rest)


@pytest.mark.parametrize("values", [[OWN], CHAT, [RESULT], [exports.otlp([each]) for each in exports.refund_run()]])
def test_bom_crlf_and_blank_lines_change_nothing(read, values):
    assert read("\ufeff\r\n" + lines(*values).replace("\n", "\r\n\r\n")) == read(lines(*values))


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", "id,answer\n1,yes\n", lines({"id": "a", "input": "Hi"}), lines({"resourceSpans": []}), "[1, 2]"],
)
def test_unknown_format_is_refused_by_naming_what_is_read(read, text):
    with pytest.raises(InputError, match=r"my traces.jsonl: .*OpenAI chat.*OTLP JSON.*Claude Code"):
        read(text)


def test_spans_of_no_agent_are_refused_and_never_an_empty_trace(read):
    with pytest.raises(InputError, match="no agent, model or tool call"):
        read(lines(exports.span(1, None, 0, 1, {"http.method": "GET"})))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (lines({"caseid": "a", "output": "Hello"}), ':1: the key "case_id" is missing'),
        (lines(OWN | {"draw": "one"}), ':1: draw is "one"'),
        (lines(OWN) + "{oops}\n", ":2: not JSON"),
        ('{"case_id": "a",}\n' + lines(OWN), ":1: not JSON"),
        (
            lines({"id": "a", "messages": CHAT}, {"id": "b"}, {"id": "c", "messages": CHAT[:1]}),
            r"(?s):2: .*:3: .*no reply",
        ),
        (lines(exports.otlp(exports.refund_run())) + '{"resourceSpans": [', ":2: not JSON"),
        ('{"messages": ' + "[" * 5000 + "]" * 5000 + "}", "nested deeper than the limit of 200"),
    ],
)
def test_a_known_format_with_a_fault_names_the_line(read, text, problem):
    with pytest.raises(InputError, match=problem) as raised:
        read(text)
    assert "OTLP" not in str(raised.value)


def test_our_own_format_streams_and_loads_nothing_heavy(tmp_path):
    path = tmp_path / "traces.jsonl"
    path.write_text(lines(OWN, OWN) + "not read yet\n")
    code = "import sys, evalkit.integrations.traces as f; print(next(f.iter_traces(sys.argv[1])).output, *sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", code, path], capture_output=True, text=True, check=True
    ).stdout.split()
    assert printed[0] == "Hello"
    assert not {"yaml", "pandas", "numpy", "aiohttp", "google.protobuf"} & set(printed)


def test_folder_joins_spans_to_logs_in_another_file(tmp_path):
    (tmp_path / "spans.jsonl").write_text(lines(exports.otlp([exports.span(1, None, 0, 1, exports.model())])))
    (tmp_path / "logs.jsonl").write_text(
        lines(exports.otlp_logs(1, ("gen_ai.choice", {"message": {"content": "Hello"}})))
    )
    (tmp_path / "notes.txt").write_text("not a trace")
    assert [(trace.output, trace.span_count) for trace in read_traces(tmp_path)] == [("Hello", 1)]


def test_file_named_after_a_case_names_only_traces_without_a_prompt(tmp_path):
    (tmp_path / "refund.1.json").write_text(lines(*CHAT))
    (tmp_path / "refund.2.json").write_text(lines(*exports.refund_run()))
    (tmp_path / "refund.3.json").write_text(lines(exports.span(1, None, 0, 1, exports.tool("lookup"), trace=2)))
    traces = iter_traces(tmp_path, case_ids={"refund"})
    assert {trace.prompt: trace.case_id for trace in traces} == {"Hi": "", "Refund order 7": "", None: "refund"}


def test_file_or_folder_named_after_a_case_names_it(tmp_path):
    (tmp_path / "late").mkdir()
    for name in ("late/1.json", "other.json", "refund.2.jsonl"):
        (tmp_path / name).write_text(lines(RESULT))
    assert [trace.case_id for trace in iter_traces(tmp_path, case_ids={"refund", "late"})] == ["late", "", "refund"]


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "admin"},
        [{"role": "admin", "name": "Kit"}, {"name": "Lou"}],
        {"type": "result", "status": "ok"},
        {"type": "phone_call", "id": 1},
        {"items": [1, 2], "choices": ["a"]},
        {"items": [{"role": "admin"}], "error": "none"},
    ],
)
def test_an_answer_that_merely_is_json_is_no_trace(answer):
    assert trace_from_documents([answer]) is None


@pytest.mark.parametrize("documents", [[CHAT], CHAT, [CHAT[1]], [{"messages": CHAT}], [RESULT]])
def test_a_live_reply_in_a_known_format_is_read(documents):
    assert trace_from_documents(documents).output == "Hello"


def test_a_line_in_our_format_is_read_as_the_same_reply_would_be(tmp_path):
    said = [{"role": "assistant", "content": "At 4 Elm Road."}, {"role": "assistant", "content": "No."}]
    lines = [
        {"case_id": "a", "output": "<think>Is it 42?</think>17", "events": ["mine"]},
        {"case_id": "b", "output": "No.", "tool_calls": [], "messages": said},
        {"case_id": "c", "output": "We are op", "finish_reason": "length"},
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    thought, chatty, cut = read_traces(tmp_path / "t.jsonl")
    assert (thought.output, chatty.said, cut.output) == ("17", ["At 4 Elm Road.", "No."], None)
