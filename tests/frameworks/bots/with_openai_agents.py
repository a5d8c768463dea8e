from agents import Agent, OpenAIResponsesModel, RunContextWrapper, Runner, function_tool
from openai import AsyncOpenAI

from .shop import PROMPT, URL, Decision, pay_back

model = OpenAIResponsesModel("gpt-4o-mini", AsyncOpenAI(base_url=URL, api_key="none", max_retries=0))


def refund(context: RunContextWrapper, order: str) -> str:
    return pay_back(order, context.context)


agent = Agent("billing", instructions=PROMPT, model=model, tools=[function_tool(refund)])
strict = agent.clone(tools=[function_tool(refund, failure_error_function=None)])
structured = agent.clone(output_type=Decision)
careful = agent.clone(tools=[function_tool(refund, needs_approval=True)])
team = Agent("lead", model=model, tools=[agent.as_tool("billing", "Ask the billing agent.")])
triage = Agent("triage", model=model, handoffs=[agent])


async def result(prompt, agent):
    return await Runner.run(agent, prompt)
