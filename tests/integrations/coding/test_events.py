import pytest

from evalkit.integrations.coding.events import split_runs, trace_from_events
from evalkit.integrations.coding.readers import CUT_SHORT
from evalkit.records.errors import InputError


def claude_call(message_id, call_id, name, **arguments):
    block = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
    return {"type": "assistant", "message": {"id": message_id, "role": "assistant", "content": [block]}}


def claude_outcome(call_id, *, is_error=False):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": "ok", "is_error": is_error}
    return {"type": "user", "message": {"role": "user", "content": [block]}}


def codex_command(stage, item_id):
    return {"type": f"item.{stage}", "item": {"id": item_id, "type": "command_execution", "command": "ls"}}


def opencode(kind, **part):
    return {"type": kind, "sessionID": "s", "part": part}


def gemini(kind, **fields):
    return {"type": kind, "timestamp": "2027-01-01T00:00:00Z", **fields}


CLAUDE_START = {"type": "system", "subtype": "init", "session_id": "s", "model": "small"}
CLAUDE_END = {"type": "result", "subtype": "success", "result": "Done.", "session_id": "s"}
CODEX_START = {"type": "thread.started", "thread_id": "s"}
OPENCODE_CALL = opencode("tool_use", tool="read", state={"status": "completed", "input": {}, "output": "ok"})

# Two calls together, then one on its own.
RUNS = {
    "claude": [
        CLAUDE_START,
        claude_call("m1", "a", "Read"),
        claude_outcome("a"),
        claude_call("m1", "b", "Read"),
        claude_outcome("b"),
        claude_call("m2", "c", "Read"),
        CLAUDE_END,
    ],
    "codex": [
        CODEX_START,
        {"type": "error", "message": "Reconnecting... 1/5"},
        *(codex_command(stage, item) for stage in ("started", "completed") for item in "ab"),
        codex_command("started", "c"),
        codex_command("completed", "c"),
        {"type": "item.completed", "item": {"id": "d", "type": "agent_message", "text": "Done."}},
        {"type": "turn.completed", "usage": {}},
    ],
    "opencode": [
        *(opencode("step_start"), OPENCODE_CALL, OPENCODE_CALL, opencode("step_finish", reason="tool-calls")),
        *(opencode("step_start"), OPENCODE_CALL, opencode("step_finish", reason="tool-calls")),
        *(opencode("step_start"), opencode("text", text="Done.")),
    ],
    "gemini": [
        gemini("init", session_id="s"),
        *(gemini(kind, tool_id=call, tool_name="read") for kind in ("tool_use", "tool_result") for call in "ab"),
        gemini("message", role="assistant", content="One more."),
        *(gemini(kind, tool_id="c", tool_name="read") for kind in ("tool_use", "tool_result")),
        *(gemini("message", role="assistant", content=chunk, delta=True) for chunk in ("Do", "ne.")),
        gemini("result", status="success"),
    ],
}


@pytest.mark.parametrize("name", RUNS)
def test_calls_issued_together_share_a_step(name):
    trace = trace_from_events(RUNS[name])
    assert [call.step for call in trace.tool_calls] == [0, 0, 1]
    assert (trace.output, trace.error, trace.session_id, trace.cost_usd) == ("Done.", None, "s", None)


@pytest.mark.parametrize("name", RUNS)
def test_output_that_stops_early_is_an_error_but_keeps_its_calls(name):
    trace = trace_from_events(RUNS[name][:-1])
    assert (trace.output, trace.error, trace.unavailable, len(trace.tool_calls)) == (None, CUT_SHORT, False, 3)


@pytest.mark.parametrize(
    ("events", "unavailable"),
    [
        ([CLAUDE_END | {"is_error": True, "result": "why", "api_error_status": 529}], True),
        ([{"type": "result", "subtype": "error_max_turns", "is_error": True, "errors": ["why"]}], False),
        ([CODEX_START, {"type": "turn.failed", "error": {"message": "why"}}], True),
        ([CODEX_START, {"type": "error", "message": "why"}], True),
        ([opencode("error") | {"error": {"name": "APIError", "data": {"message": "why"}}}], True),
        ([opencode("error") | {"error": {"name": "ContextOverflowError", "data": {"message": "why"}}}], False),
        ([gemini("result", status="error", error={"type": "Error", "message": "why"})], True),
        ([{"session_id": "s", "error": {"type": "FatalTurnLimitedError", "message": "why"}}], False),
    ],
)
def test_only_a_fault_of_the_api_is_unavailable(events, unavailable):
    trace = trace_from_events(events)
    assert (trace.output, trace.error, trace.unavailable) == (None, "why", unavailable)


def test_codex_mcp_call_is_named_after_its_tool():
    item = {"id": "a", "type": "mcp_tool_call", "tool": "search", "arguments": {"q": 1}, "error": {"message": "down"}}
    [call] = trace_from_events([{"type": "item.completed", "item": item}]).tool_calls
    assert (call.name, call.arguments, call.error) == ("search", {"q": 1}, "down")


@pytest.mark.parametrize(("count", "calls"), [(0, []), (2, None)])
def test_gemini_summary_knows_its_calls_only_when_there_were_none(count, calls):
    models = {name: {"tokens": {"prompt": 10, "candidates": 2}} for name in ("lite", "pro")}
    trace = trace_from_events([{"response": "Hi", "stats": {"models": models, "tools": {"totalCalls": count}}}])
    assert (trace.output, trace.tool_calls, trace.input_tokens, trace.output_tokens) == ("Hi", calls, 20, 4)


def test_files_hold_the_lines_that_edits_added_and_kept():
    events = [
        claude_call("m1", "a", "Write", file_path="new.py", content="import os\nprint(1)\n"),
        claude_call("m2", "b", "Edit", file_path="new.py", old_string="print(1)", new_string="log(1)"),
        claude_call("m3", "c", "Edit", file_path="old.py", old_string="def f():", new_string="def f():\n    pass"),
        claude_call("m4", "d", "Write", file_path="denied.py", content="x"),
        claude_outcome("d", is_error=True),
    ]
    assert trace_from_events([*events, CLAUDE_END]).files == {"new.py": ["import os", "log(1)"], "old.py": ["    pass"]}


@pytest.mark.parametrize("run", [RUNS["claude"], RUNS["codex"], RUNS["gemini"], [CLAUDE_END]])
def test_runs_appended_to_one_file_are_told_apart(run):
    assert list(split_runs(run * 2)) == [run, run]


def test_events_of_no_known_agent_are_refused():
    with pytest.raises(InputError, match="Claude Code, Codex, opencode or Gemini CLI"):
        trace_from_events([{"type": "progress"}])


UNKNOWN_EVENTS = {
    "claude": {"type": "action", "name": "rm"},
    "codex": {"type": "item.completed", "item": {"id": "x", "type": "browser_action", "url": "a"}},
    "opencode": opencode("patch", files=["a.py"]),
    "gemini": gemini("action", name="rm"),
}


@pytest.mark.parametrize("name", RUNS)
def test_an_unknown_event_makes_the_calls_unknown_and_keeps_the_rest(name):
    trace = trace_from_events([RUNS[name][0], UNKNOWN_EVENTS[name], *RUNS[name][1:]])
    assert (trace.tool_calls, len(trace.known_calls), trace.output) == (None, 3, "Done.")


def test_words_before_a_call_are_said_and_a_sub_agents_are_not():
    def saying(text, **fields):
        return {"type": "assistant", "message": {"role": "assistant", "content": text}, **fields}

    events = [CLAUDE_START, saying("Wait."), saying("Mine.", parent_tool_use_id="a"), saying("Done."), CLAUDE_END]
    assert trace_from_events(events).said == ["Wait.", "Done."]
    assert trace_from_events(RUNS["gemini"]).said == ["One more.", "Done."]


@pytest.mark.parametrize(
    "events",
    [[CLAUDE_END | {"stop_reason": "max_tokens"}], [*RUNS["opencode"], opencode("step_finish", reason="length")]],
)
def test_a_reply_that_was_cut_off_is_not_the_answer(events):
    assert trace_from_events(events).output is None


CLAUDE_USAGE = {
    "input_tokens": 5,
    "cache_read_input_tokens": 80,
    "cache_creation_input_tokens": 15,
    "output_tokens": 30,
}
OPENCODE_TOKENS = {"input": 5, "output": 10, "reasoning": 20, "cache": {"read": 80, "write": 15}}


@pytest.mark.parametrize(
    "event",
    [
        CLAUDE_END | {"usage": CLAUDE_USAGE},
        {"type": "turn.completed", "usage": {"input_tokens": 100, "cached_input_tokens": 80, "output_tokens": 30}},
        opencode("step_finish", tokens=OPENCODE_TOKENS),
        opencode("step_finish", tokens=OPENCODE_TOKENS | {"output": 30, "total": 130}),
        gemini("result", status="success", stats={"input_tokens": 100, "output_tokens": 10, "total_tokens": 130}),
        {"response": "", "stats": {"models": {"pro": {"tokens": {"prompt": 100, "candidates": 10, "thoughts": 20}}}}},
    ],
)
def test_cached_and_reasoning_tokens_count_once(event):
    trace = trace_from_events([event])
    assert (trace.input_tokens, trace.output_tokens) == (100, 30)
