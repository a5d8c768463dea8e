from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command

from .shop import PROMPT, URL, Decision, pay_back

model = ChatOpenAI(model="gpt-4o-mini", base_url=URL, api_key="none", max_retries=0)


@tool
def refund(order: str, runtime: ToolRuntime[dict]) -> str:
    """Refund an order."""
    return pay_back(order, runtime.context)


@tool
def billing(input: str) -> str:
    """Ask the billing agent."""
    return create_agent(model, [refund]).invoke({"messages": [("user", input)]})["messages"][-1].content


@tool
def transfer_to_billing(runtime: ToolRuntime[dict]) -> Command:
    """Hand the user to billing."""
    messages = [*runtime.state["messages"], ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)]
    return Command(goto="billing", update={"messages": messages}, graph=Command.PARENT)


agent = strict = create_agent(model, [refund], system_prompt=PROMPT, checkpointer=InMemorySaver())
structured = create_agent(model, [refund], response_format=ToolStrategy(Decision))
careful = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
team = create_agent(model, [billing])
triage = (
    StateGraph(MessagesState)
    .add_node("triage", create_agent(model, [transfer_to_billing]))
    .add_node("billing", create_agent(model, [refund], system_prompt=PROMPT))
    .set_entry_point("triage")
    .compile()
)


async def result(prompt, agent):
    return await agent.ainvoke({"messages": [("user", prompt)]}, {"configurable": {"thread_id": "one"}})
