import asyncio
import json
import sys

import pytest

from evalkit.agents import process
from evalkit.agents.event_loop import run_sync
from evalkit.agents.replies import trace_from_text
from evalkit.integrations.traces import trace_from_documents
from evalkit.records.case import Case
from evalkit.records.errors import Unavailable
from tests.fakes.agent_calls import agent_settings, draw_once, eventually, is_running, open_agent

AWKWARD_PROMPT = "$(touch ran); `touch ran` 'é' \"{session_id}\" {prompt} \\1\n* second line"
FAMILY = "sleep 600 & echo $! >> pids; (trap '' TERM; exec sleep 600) & echo $! >> pids; echo $$ >> pids"


def shell(script, *arguments, **table):
    return agent_settings(command=["sh", "-c", script, "agent", *arguments], **table)


def all_ended(folder):
    pids = (folder / "pids").read_text().split()
    return len(pids) == 3 and eventually(lambda: not any(map(is_running, pids)), 10)


def test_prompt_arrives_whole_on_stdin(tmp_path):
    trace = draw_once(agent_settings(command=["cat"]), tmp_path, AWKWARD_PROMPT)
    assert (trace.output, trace.tool_calls) == (AWKWARD_PROMPT, None)


def test_prompt_as_an_argument_is_one_argument_that_no_shell_reads_and_stdin_is_empty(tmp_path):
    trace = draw_once(shell('printf "%s %s" "$#" "$1"; cat', "--ask={prompt}"), tmp_path, AWKWARD_PROMPT)
    assert trace.output == f"1 --ask={AWKWARD_PROMPT}"
    assert not (tmp_path / "ran").exists()


def test_command_runs_in_the_suites_folder_and_is_told_its_draw(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM", "blue")
    agent = shell(
        'echo "$(pwd -P) $EVALKIT_CASE_ID $EVALKIT_DRAW $EVALKIT_SESSION_ID $MODE"', env={"MODE": "${TEAM}-1"}
    )
    first, second = draw_once(agent, tmp_path), draw_once(agent, tmp_path)
    assert first.output == f"{tmp_path.resolve()} order 3 {first.session_id} blue-1"
    assert first.session_id != second.session_id


def test_command_need_not_read_a_prompt_larger_than_the_pipe(tmp_path):
    assert draw_once(shell("echo done"), tmp_path, "x" * 2**20).output == "done"


def test_bytes_that_are_not_utf8_do_not_sink_the_draw(tmp_path):
    assert draw_once(shell(r"printf '\357\273\277caf\351\r\n'"), tmp_path).output == "caf\ufffd"


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("echo half; echo 'no such order' >&2; exit 3", "the command exited with code 3: no such order"),
        ("kill -9 $$", "the command was killed by signal 9"),
    ],
)
def test_failed_command_fails_the_draw_with_its_last_words(script, error, tmp_path):
    trace = draw_once(shell(script), tmp_path)
    assert (trace.error, trace.output) == (error, None)


def test_secret_is_redacted_before_stderr_is_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "abcdefghij0123456789")
    trace = draw_once(shell('printf "%s%0990d" "$SHOP_TOKEN" 0 >&2; exit 1'), tmp_path)
    assert "123456789" not in trace.error


def test_exit_code_75_means_infrastructure_and_may_be_retried(tmp_path):
    with pytest.raises(Unavailable, match="model is overloaded") as raised:
        draw_once(shell("echo model is overloaded >&2; exit 75"), tmp_path)
    assert raised.value.retry


def test_missing_program_could_not_run(tmp_path):
    with pytest.raises(Unavailable, match="could not start") as raised:
        draw_once(agent_settings(command=["./absent"], deploy=["true"]), tmp_path)
    assert not raised.value.retry


def test_endless_output_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 2**20)
    assert draw_once(agent_settings(command=["yes"]), tmp_path).error == "the command printed more than 1 MiB"


def test_timeout_kills_the_whole_family(tmp_path):
    trace = draw_once(shell(f"{FAMILY}; echo thinking >&2; wait", timeout_s=2), tmp_path)
    assert trace.error == "timed out: no answer within timeout_s = 2: thinking"
    assert all_ended(tmp_path)


def test_children_that_hold_stdout_neither_delay_the_answer_nor_outlive_it(tmp_path):
    assert draw_once(shell(f"{FAMILY}; echo done"), tmp_path).output == "done"
    assert all_ended(tmp_path)


def test_cancellation_kills_the_family_even_a_child_in_a_session_of_its_own(tmp_path):
    own_session = f"{sys.executable} -c \"import os, time; os.setsid(); open('up', 'w'); time.sleep(600)\""
    script = FAMILY.replace("sleep 600", own_session, 1) + "; wait"

    async def cancel_midway():
        async with open_agent(shell(script), folder=tmp_path) as agent:
            task = asyncio.create_task(agent.draw(Case(id="a", prompt="a"), 0))
            await asyncio.to_thread(eventually, (tmp_path / "up").exists)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled()

    assert run_sync(cancel_midway())
    assert all_ended(tmp_path)


TRACE = {"output": "Refunded.", "tool_calls": [{"name": "refund", "arguments": {"id": 7}}], "cost_usd": 0.25, "x": 1}
MESSAGES = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "refund", "input": {"id": 7}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
    {"role": "assistant", "content": "Refunded."},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TRACE),
        json.dumps(TRACE, indent=2) + "\r\n",
        f"loading model\n{json.dumps(TRACE)}\n",
        f"loading model\n{json.dumps(TRACE)}\nclosing connections\n",
        f"loading model\n{json.dumps(TRACE, indent=2)}\n",
        json.dumps(MESSAGES),
        "\n".join(map(json.dumps, MESSAGES)),
    ],
)
def test_trace_or_messages_on_stdout_are_read(text):
    trace = trace_from_text(text, trace_from_documents)
    assert (trace.output, [(call.name, call.arguments) for call in trace.tool_calls]) == (
        "Refunded.",
        [("refund", {"id": 7})],
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"city": "Paris", "model": "T"}',
        '{"output": 42}',
        '{"error": "no such order", "order": 7}',
        '{"role": "admin", "content": "x"}',
        '{"type": "result", "value": 3}',
        '{"type": "text", "text": "hi"}',
        '{"type": "error", "message": "no such order"}',
        '{"items": [{"type": "book", "name": "Emma"}]}',
        '"quoted"',
        "[1, 2]",
        "[]",
        '{"a": 1}\n{"a": 2}',
        'Send this:\n{"output": "x"}',
        'Send this:\n{"role": "assistant", "content": "x"}\nand wait.',
        "{not json",
    ],
)
def test_answer_that_merely_is_or_holds_json_stays_the_answer(text):
    trace = trace_from_text(text, trace_from_documents)
    assert (trace.output, trace.tool_calls, trace.error) == (text, None, None)


def test_trace_with_a_wrong_field_is_not_taken_for_an_answer():
    trace = trace_from_text('{"output": "ok", "tool_calls": [{"tool": "refund"}]}', trace_from_documents)
    assert trace.output is None
    assert '"name" is missing in tool_calls[0]' in trace.error
