from strands import Agent, ToolContext, tool
from strands.hooks import AfterToolCallEvent
from strands.models.openai import OpenAIModel
from strands.multiagent import Swarm
from strands.vended_interventions.hitl import HumanInTheLoop

from .shop import PROMPT, URL, Decision, pay_back

model = OpenAIModel(client_args={"base_url": URL, "api_key": "none", "max_retries": 0}, model_id="gpt-4o-mini")


@tool(context=True)
def refund(order: str, tool_context: ToolContext) -> str:
    """Refund an order."""
    return pay_back(order, tool_context.invocation_state)


@tool
def billing(input: str) -> str:
    """Ask the billing agent."""
    return str(specialist(input))


def stop_at_an_exception(event: AfterToolCallEvent):
    if event.exception:
        raise event.exception


def bot(tools=(refund,), **options):
    return Agent(model, tools=list(tools), system_prompt=PROMPT, callback_handler=None, retry_strategy=None, **options)


agent, specialist = bot(), bot()
strict = bot(hooks=[stop_at_an_exception])
structured = bot(structured_output_model=Decision)
careful = bot(interventions=[HumanInTheLoop()])
team = bot([billing])
triage = Swarm([bot([], name="triage"), bot(name="billing")])


async def result(prompt, agent):
    return await agent.invoke_async(prompt)
