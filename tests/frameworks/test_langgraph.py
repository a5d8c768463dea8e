"""Graphs and chains come in more shapes than the other frameworks' agents."""

import json
import operator
import threading
from typing import Annotated, TypedDict

import pytest

from evalkit.records.errors import InputError
from tests.fakes.chat_model import Call
from tests.frameworks.conftest import only

pytestmark = only("langgraph")
REFUND = Call("refund", {"order": "A-1"})


def graph_of(*nodes, state=None, **options):
    from langgraph.graph import MessagesState, StateGraph

    return StateGraph(state or MessagesState).add_sequence(nodes).set_entry_point(nodes[0].__name__).compile(**options)


def test_middleware_written_only_for_sync_runs_works_and_repeats_nothing(bots, model, draw):
    from langchain.agents.middleware import wrap_tool_call

    middleware = wrap_tool_call(lambda request, handler: handler(request))
    refunds = []
    model.script = [REFUND, "Done.", "Bye."]
    say = draw(bots.create_agent(bots.model, [bots.refund], middleware=[middleware]), fixture={"refunds": refunds})
    trace = say("Refund A-1.")
    assert (refunds, len(trace.tool_calls), trace.said, trace.input_tokens) == (["A-1"], 1, ["Done."], 200)
    assert say("Thanks.").said == ["Bye."]


@pytest.mark.parametrize("kind", [list, Annotated[list, operator.add]])
def test_messages_may_have_any_reducer_and_the_state_any_value(framework, draw, kind):
    async def count(state):
        said = [("assistant", f"{len(state['messages'])} so far")]
        return {"messages": state["messages"] + said if kind is list else said, "lock": threading.Lock()}

    say = draw(graph_of(count, state=TypedDict("State", {"messages": kind, "lock": object})))
    assert [say("Hi.").said for _ in range(2)] == [["1 so far"], ["3 so far"]]


def test_a_store_keeps_what_it_was_seeded_with_and_nothing_from_another_draw(framework, draw):
    from langgraph.store.memory import InMemoryStore

    def visit(state, *, store):
        visits = store.get(("shop",), "visits").value["count"] + 1
        store.put(("shop",), "visits", {"count": visits})
        return {"messages": [("assistant", str(visits))]}

    store = InMemoryStore()
    store.put(("shop",), "visits", {"count": 10})
    graph = graph_of(visit, store=store)
    one, other = draw(graph), draw(graph)
    assert [one("Hi.").output, one("Hi.").output, other("Hi.").output] == ["11", "12", "11"]


def test_a_router_costs_tokens_and_says_nothing(bots, model, draw):
    def route(state):
        bots.model.invoke("Which team?")

    def answer(state):
        return {"messages": [bots.model.invoke(state["messages"])]}

    model.script = ["billing", "Hello."]
    trace = draw(graph_of(route, answer))("Hi.")
    assert (trace.said, trace.input_tokens) == (["Hello."], 200)


def test_a_question_asked_by_interrupt_is_the_reply_and_the_next_turn_answers_it(framework, draw):
    from langgraph.types import interrupt

    def ask(state):
        return {"messages": [("assistant", f"Refunded {interrupt('Which order?')}.")]}

    say = draw(graph_of(ask))
    assert [say("A refund.").said, say("A-1").said] == [["Which order?"], ["Refunded A-1."]]


@pytest.mark.parametrize(("decision", "made"), [({"approve": True}, 1), ("No.", 0)])
def test_a_breakpoint_before_the_tools_is_a_pause_for_approval(bots, model, draw, decision, made):
    model.script = [REFUND, "As you wish."]
    say = draw(bots.create_agent(bots.model, [bots.refund], interrupt_before=["tools"]))
    assert say("Refund A-1.").tool_calls == []
    trace = say(decision)
    assert (len(trace.tool_calls), trace.output) == (made, "As you wish.")


def test_a_pause_inside_a_subgraph_counts_each_call_once(bots, model, draw):
    from langgraph.graph import MessagesState, StateGraph

    graph = StateGraph(MessagesState).add_node("billing", bots.careful).set_entry_point("billing")
    model.script = [REFUND, ["Next.", Call("refund", {"order": "A-2"})], "Done."]
    say = draw(graph)
    traces = [say("Refund both."), say({"approve": True}), say({"approve": True})]
    assert [[call.arguments["order"] for call in trace.tool_calls] for trace in traces] == [[], ["A-1"], ["A-2"]]
    assert sum(trace.input_tokens for trace in traces) == 300


def test_an_earlier_turns_structured_answer_is_not_this_turns(framework, draw):
    from langgraph.graph import MessagesState

    class State(MessagesState):
        structured_response: dict

    def answer(state):
        first = {"structured_response": {"ok": True}} if len(state["messages"]) == 1 else {}
        return {"messages": [("assistant", "Bye.")]} | first

    say = draw(graph_of(answer, state=State))
    assert [say("Hi.").output, say("Bye.").output] == ['{"ok": true}', "Bye."]


def test_a_graph_without_messages_answers_with_what_it_wrote(framework, draw):
    class State(TypedDict):
        question: str
        length: int

    def measure(state):
        return {"length": len(state["question"])}

    graph = graph_of(measure, state=State)
    assert [json.loads(draw(graph)(given).output) for given in ("abc", {"question": "abc"})] == [{"length": 3}] * 2


@pytest.mark.parametrize("key", ["history", None])
def test_a_chain_is_given_the_earlier_turns(bots, model, draw, key):
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate

    prompt = ChatPromptTemplate([("placeholder", "{history}"), ("user", "{text}")])
    model.script = ["One.", "Two."]
    say = draw(prompt | bots.model | StrOutputParser() if key else bots.model.bind(stop=[]) | StrOutputParser())
    say("a")
    trace = say("b")
    assert (trace.output, trace.input_tokens, trace.tool_calls) == ("Two.", 100, [])
    assert [text for _, text in model.requests[1]] == ["a", "One.", "b"]


def test_a_chain_with_no_place_for_earlier_turns_says_so(bots, model, draw):
    from langchain_core.prompts import ChatPromptTemplate

    model.script = ["One."]
    say = draw(ChatPromptTemplate([("user", "{text}")]) | bots.model)
    assert say("a").output == "One."
    with pytest.raises(InputError):
        say("b")
