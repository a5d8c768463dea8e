"""Real files from other tools, against their model-labelled answers."""

import json

import pytest

from evalkit.integrations.traces import read_traces


@pytest.fixture(scope="module")
def corpus(shared):
    folder = shared / "corpus"
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["traces"]
    assert set(expected) == {f"traces/{file.name}" for file in (folder / "traces").iterdir()}
    return {name.removeprefix("traces/"): (read_traces(folder / name), answer) for name, answer in expected.items()}


def uncounted_tokens(session, name):
    """The labels give the counts as each program prints them, and some leave out the cached or the reasoning tokens."""
    if name.startswith(("claude", "opencode")) and session["input_tokens"]:
        cached = session.get("cache_read_tokens", 0) + session.get("cache_write_tokens", 0)
        return {"input_tokens": session["input_tokens"] + cached}
    return {"output_tokens": 17_437 - 17_144} if name == "gemini-stream-read-file.jsonl" else {}


def disagreements(trace, session, name):
    calls = trace.tool_calls
    found = {
        "tools": None if calls is None else [call.name for call in calls],
        "first_call_args": calls[0].arguments if calls else None,
        "input_tokens": trace.input_tokens,
        "output_tokens": trace.output_tokens,
        "cost_usd": trace.cost_usd if trace.cost_usd is None else pytest.approx(trace.cost_usd),
        "failed_tools": [call.name for call in calls or [] if call.error],
        "run_error": trace.error is not None,
        "session_id": trace.session_id,
        "trial": trace.draw,
    }
    wanted = {"run_error": False} | session | uncounted_tokens(session, name)
    yield from ((key, value, wanted[key]) for key, value in found.items() if key in wanted and value != wanted[key])
    answer = session["final_answer_contains"]
    if (trace.output is None) != (answer is None) or (answer and answer not in trace.output):
        yield "answer", trace.output, answer
    if "final_answer_excludes" in session and session["final_answer_excludes"] in trace.output:
        yield "answer", trace.output, "no commentary"
    if "task_id" in session and trace.case_id != str(session["task_id"]):
        yield "case_id", trace.case_id, session["task_id"]


def test_every_file_gives_its_tools_arguments_answer_tokens_and_cost(corpus):
    wrong = [
        (name, *disagreement)
        for name, (traces, answer) in corpus.items()
        for trace, session in zip(traces, answer["sessions"], strict=True)
        for disagreement in disagreements(trace, session, name)
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("openai-chat-parallel.json", [0, 0]),
        ("anthropic-messages-parallel.json", [0, 0, 0, 0]),
        ("anthropic-messages-cut-short.json", [0, 1]),
        ("spans-openinference-openai-agents.json", [0, 1, 1, 2]),
        ("spans-openllmetry-openai-agents.json", [0, 1, 2, 3, 4]),
        ("otlp-genai-events-strands.jsonl", [0, 1]),
        ("claude-stream-subagent.jsonl", [0, 1]),
        ("codex-file-change.jsonl", [0, 1]),
    ],
)
def test_only_calls_issued_together_share_a_step(corpus, name, steps):
    [trace], _ = corpus[name]
    assert [call.step for call in trace.tool_calls] == steps


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("otlp-genai-events-strands.jsonl", "What are the latest developments in artificial intelligence?"),
        ("otlp-openinference-langchain-rag.json", "what was meta's revenue in Q4 2023"),
        ("spans-openinference-smolagents.json", "What is the population of Tokyo?"),
        ("spans-openinference-openai-agents.json", "What is 42 multiplied by 17, then divided by 3?"),
        ("clickhouse-openllmetry-langgraph.json", "Could you generate a random number between 2 and 3?"),
        ("agentcore-adot-strands-session.json", "What is the capital of France? Answer in one sentence."),
        ("agentcore-logs-only-strands-tool-error.json", "Hello"),
        ("jaeger-adk-helm-good.json", "list all Helm releases"),
        ("spans-adk-gemini.json", "What is 15 multiplied by 37?"),
        ("claude-stream-subagent.jsonl", None),
    ],
)
def test_prompt_is_what_the_user_asked_and_not_a_template_or_a_sub_agents_task(corpus, name, prompt):
    [trace], _ = corpus[name]
    assert trace.prompt == prompt
