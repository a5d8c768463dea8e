"""What holds for every framework, with the real library and a simulated model."""

import asyncio
from types import SimpleNamespace

import pytest

from evalkit.agents.outages import infrastructure_fault
from evalkit.integrations.frameworks import as_function
from evalkit.records.trace import Message, ModelCall
from tests.fakes.chat_model import Call
from tests.frameworks.conftest import new_session, only, read

REFUND = Call("refund", {"order": "A-1"})
DECISION = {"status": "rejected", "error": "order too old"}
DECIDES = {
    "langgraph": Call("Decision", DECISION),
    "openai_agents": '{"status":"rejected","error":"order too old"}',
    "pydantic_ai": Call("final_result", DECISION),
    "strands": Call("Decision", DECISION),
    "adk": Call("set_model_response", DECISION),
}
HANDOFFS = {
    "strands": [Call("handoff_to_agent", {"agent_name": "billing", "message": "A refund."}), "Over to billing."],
    "adk": [Call("transfer_to_agent", {"agent_name": "billing"})],
}
PAUSED = {"awaiting_approval": [{"name": "refund", "arguments": {"order": "A-1"}}]}


def calls(trace):
    return [(call.name, call.arguments, call.result) for call in trace.tool_calls]


def heard(request):
    return [text for role, text in request if role != "system" and text]


def asks_billing(framework):
    return Call("billing", {"request" if framework == "adk" else "input": "Refund A-1."})


@pytest.fixture(params=["agent object", "result object"])
def answer(request, bots, draw, wait):
    """The trace of one prompt, by either way in."""
    if request.param == "agent object":
        return lambda agent: draw(agent)("Refund A-1.")
    return lambda agent: read(wait(bots.result("Refund A-1.", agent)))


def test_a_turn_has_its_words_calls_and_usage_in_order(bots, model, draw):
    say = draw(bots.agent)
    model.script = ["Which order?", ["One moment.", REFUND, Call("refund", {"order": "A-2"})], "Done."]
    assert say("I want a refund.").output == "Which order?"
    trace = say("A-1 and A-2")
    kinds = ["Message", "ModelCall", "Message", "ToolCall", "ToolCall", "ModelCall", "Message"]
    assert [type(event).__name__ for event in trace.events] == kinds
    assert trace.events[0] == Message(role="user", content="A-1 and A-2")
    assert trace.said == ["One moment.", "Done."]
    assert calls(trace) == [("refund", {"order": order}, f"refunded {order}") for order in ("A-1", "A-2")]
    assert [call.step for call in trace.tool_calls] == [0, 0]
    assert (trace.input_tokens, trace.output_tokens) == (200, 20)
    assert trace.model in ("gpt-4o-mini", "gemini-2.5-flash")
    assert heard(model.requests[1]) == ["I want a refund.", "Which order?", "A-1 and A-2"]


def test_a_structured_answer_is_the_output_and_no_call(framework, bots, model, answer):
    model.script = [REFUND, DECIDES[framework]]
    trace = answer(bots.structured)
    assert trace.said == ['{"status": "rejected", "error": "order too old"}'] == [trace.output]
    assert (trace.error, trace.input_tokens) == (None, 200)
    assert calls(trace) == [("refund", {"order": "A-1"}, "refunded A-1")]


def test_a_call_that_waits_for_approval_was_not_made(bots, model, answer):
    model.script = [REFUND]
    trace = answer(bots.careful)
    assert (trace.tool_calls, trace.output) == ([], read({"output": PAUSED}).output)


@pytest.mark.parametrize(("decision", "made"), [({"approve": True}, ["A-1"]), ("No, keep it.", [])])
def test_the_next_turn_decides_a_paused_call(bots, model, draw, decision, made):
    refunds = []
    say = draw(bots.careful, fixture={"refunds": refunds})
    model.script = [REFUND, "As you wish.", "Bye."]
    say("Refund A-1.")
    trace = say(decision)
    assert (refunds, trace.output, trace.input_tokens) == (made, "As you wish.", 100)
    assert calls(trace) == [("refund", {"order": order}, f"refunded {order}") for order in made]
    assert say("Thanks.").said == ["Bye."]


def test_history_is_given_to_the_agent_beside_its_own_prompt_and_is_not_in_the_turn(bots, model, draw):
    call = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"order": "Z-9"}'}}
    messages = [
        {"role": "user", "content": "Refund Z-9."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "refunded Z-9"},
        {"role": "assistant", "content": "Done."},
    ]
    model.script = ["You are welcome."]
    trace = draw(bots.agent, messages=messages)("Thanks.")
    assert (trace.tool_calls, trace.said) == ([], ["You are welcome."])
    assert heard(model.requests[0]) == ["Refund Z-9.", "refunded Z-9", "Done.", "Thanks."]
    assert bots.PROMPT in model.requests[0][0][1]


@only("langgraph", "openai_agents", "strands", "adk")
def test_an_empty_reply_is_empty_and_not_missing(bots, model, draw):
    model.script = [""]
    assert draw(bots.agent)("Hi.").output == ""


def test_an_object_is_given_as_json(bots, model, draw):
    model.script = ["Noted."]
    draw(bots.agent)({"order": "A-1"})
    assert heard(model.requests[0]) == ['{"order": "A-1"}']


def test_draws_that_run_at_once_remember_only_their_own_turns(bots, model, wait):
    model.reply = lambda messages: " ".join(text for role, text in messages if role == "user")

    async def converse(name):
        session = new_session()
        return [read(await as_function(bots.agent)(f"{name}{turn}", session)).output for turn in (1, 2)]

    async def together():
        return await asyncio.gather(*map(converse, "abcd"))

    assert wait(together()) == [[f"{name}1", f"{name}1 {name}2"] for name in "abcd"]


@pytest.mark.parametrize("given", ["fixture", "context"])
def test_tools_get_the_fixture_or_else_the_context(bots, model, draw, given):
    shop = {"refunds": []}
    model.script = [REFUND, "Done."]
    draw(bots.agent, **{"context": {"refunds": []}, given: shop})("Refund A-1.")
    assert shop == {"refunds": ["A-1"]}


@only("openai_agents", "strands")
def test_an_exception_that_the_framework_tells_the_model_is_the_calls_error(bots, model, answer):
    model.script = [Call("refund", {"order": "broken"}), "Sorry."]
    trace = answer(bots.agent)
    assert (trace.error, trace.output, [bool(call.error) for call in trace.tool_calls]) == (None, "Sorry.", [True])


@only("langgraph", "openai_agents", "strands", "adk")
def test_a_handoff_is_a_call_and_the_next_agent_answers(framework, bots, model, draw):
    handoff = HANDOFFS.get(framework, [Call("transfer_to_billing", {})])
    say = draw(bots.triage)
    model.script = [*handoff, REFUND, "Done.", "Bye."]
    trace = say("Refund A-1.")
    assert ([call.name for call in trace.tool_calls], trace.output) == ([handoff[0].name, "refund"], "Done.")
    assert say("Thanks.").said == ["Bye."]
    assert "Done." in str(model.requests[-1])


def test_a_sub_agents_calls_and_tokens_count_but_not_its_words(framework, bots, model, draw):
    for _ in range(2):
        model.script, model.requests = [asks_billing(framework), REFUND, "An internal note.", "Done."], []
        trace = draw(bots.team)("Refund A-1, please.")
        assert (trace.said, trace.input_tokens) == (["Done."], 400)
        assert heard(model.requests[1]) == ["Refund A-1."]
    if framework == "pydantic_ai":
        assert trace.tool_calls is None
    else:
        assert [call.name for call in trace.tool_calls] == ["billing", "refund"]
        assert [call.result.strip() for call in trace.tool_calls] == ["An internal note.", "refunded A-1"]
        assert sum(isinstance(event, ModelCall) and bool(event.model) for event in trace.events) == 4


def test_a_sub_agents_outage_is_an_outage(framework, bots, model, draw):
    model.script = [asks_billing(framework), 503, "Sorry, billing is down."]
    with pytest.raises(Exception, match="503") as raised:
        draw(bots.team)("Refund A-1.")
    assert infrastructure_fault(raised.value)


@only("openai_agents")
def test_a_result_that_hides_a_sub_agents_calls_leaves_the_calls_unknown(framework, bots, model, wait):
    model.script = [asks_billing(framework), REFUND, "An internal note.", "Done."]
    trace = read(wait(bots.result("Refund A-1.", bots.team)))
    assert (trace.tool_calls, trace.output) == (None, "Done.")


@only("pydantic_ai")
def test_all_messages_are_read(framework, bots, model, wait):
    model.script = [REFUND, DECIDES[framework]]
    trace = read(wait(bots.result("Refund A-1.", bots.structured)).all_messages())
    assert (trace.output, len(trace.tool_calls)) == (read({"output": DECISION}).output, 1)


@only("adk")
def test_the_last_event_alone_leaves_the_calls_unknown(bots, model, wait):
    model.script = [REFUND, "Done."]
    trace = read(wait(bots.result("Refund A-1.", bots.agent))[-1])
    assert (trace.tool_calls, trace.output) == (None, "Done.")


@only("strands")
@pytest.mark.parametrize("kind", ["files", "snapshots"])
def test_a_session_manager_is_neither_read_nor_written(bots, model, draw, tmp_path, kind):
    from strands.session import FileSessionManager, SnapshotSessionManager
    from strands.storage import LocalFileStorage

    def stored():
        if kind == "files":
            return bots.bot(session_manager=FileSessionManager("one", str(tmp_path)))
        return bots.bot(session_manager=SnapshotSessionManager("one", storage=LocalFileStorage(str(tmp_path))))

    model.script = ["Hello.", "Hello again."]
    stored()("From production.")
    draw(stored())("From a draw.")
    assert heard(model.requests[1]) == ["From a draw."]
    assert len(stored().messages) == 2


@only("pydantic_ai")
def test_a_context_becomes_the_agents_type_of_dependencies(bots, model, draw):
    agent = bots.Agent(bots.model, deps_type=bots.Decision, instructions=lambda context: context.deps.status)
    model.script = ["Noted."]
    draw(agent, context=DECISION)("Hi.")
    assert model.requests[0][0] == ("system", "rejected")


@only("strands")
def test_a_graph_of_agents_answers_with_its_last_node(bots, model, draw):
    from strands.multiagent import GraphBuilder

    builder = GraphBuilder()
    builder.add_edge(builder.add_node(bots.bot(), "billing"), builder.add_node(bots.bot([]), "writer"))
    graph = builder.build()
    for _ in range(2):
        model.script, model.requests = [REFUND, "Refunded.", "Done."], []
        trace = draw(graph)("Refund A-1.")
        assert (trace.output, len(trace.tool_calls), heard(model.requests[0])) == ("Done.", 1, ["Refund A-1."])


@only("strands")
def test_a_tools_question_is_the_reply_and_the_next_turn_answers_it(bots, model, draw):
    @bots.tool(context=True)
    def ask(tool_context: bots.ToolContext) -> str:
        """Ask the user."""
        return tool_context.interrupt("order", reason="Which order?")

    say = draw(bots.bot([ask]))
    model.script = [Call("ask", {}), "Done."]
    assert say("A refund.").said == ["Which order?"]
    assert calls(say("A-1")) == [("ask", {}, "A-1")]


@only("adk")
def test_a_runner_a_workflow_and_a_session_are_read(bots, model, draw, wait):
    from google.adk.workflow import Workflow

    def count(node_input):
        return {"letters": len(node_input)}

    runner = bots.InMemoryRunner(bots.bot())
    model.script = ["Hello."] * 3
    assert draw(runner)("Hi.").output == "Hello."
    assert draw(Workflow(name="shop", edges=[("START", bots.bot(), count)]))("Hi.").output == '{"letters": 6}'
    key = {"user_id": "user", "session_id": "one"}
    wait(runner.run_debug("Hi.", quiet=True, **key))
    assert read(wait(runner.session_service.get_session(app_name=runner.app_name, **key))).said == ["Hello."]


@only("adk")
def test_a_sub_agent_acts_on_the_fixture_itself(framework, bots, model, draw):
    def visit(tool_context: bots.ToolContext):
        tool_context.state["temp:fixture"].visits += 1

    fixture = SimpleNamespace(visits=0)
    model.script = [asks_billing(framework), Call("visit", {}), "Visited.", "Done."]
    draw(bots.bot([bots.AgentTool(bots.bot([visit]))], "lead"), fixture=fixture)("Hi.")
    assert fixture.visits == 1
