from google.adk.agents import Agent
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, FunctionTool, ToolContext

from .shop import PROMPT, URL, Decision, pay_back

model = Gemini(model="gemini-2.5-flash", base_url=URL)


def refund(order: str, tool_context: ToolContext) -> str:
    """Refund an order."""
    return pay_back(order, tool_context.state.to_dict())


def bot(tools=(refund,), name="billing", **options):
    return Agent(name=name, model=model, instruction=PROMPT, tools=list(tools), **options)


agent = strict = bot()
structured = bot(output_schema=Decision)
careful = bot([FunctionTool(refund, require_confirmation=True)])
team = bot([AgentTool(bot())], "lead")
triage = bot([], "triage", sub_agents=[bot()])


async def result(prompt, agent):
    return await InMemoryRunner(agent).run_debug(prompt, quiet=True)
