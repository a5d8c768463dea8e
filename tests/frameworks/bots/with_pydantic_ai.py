from openai import AsyncOpenAI
from pydantic_ai import Agent, DeferredToolRequests, RunContext, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from .shop import PROMPT, URL, Decision, pay_back

client = AsyncOpenAI(base_url=URL, api_key="none", max_retries=0)
model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(openai_client=client))


def refund(context: RunContext, order: str) -> str:
    return pay_back(order, context.deps)


async def billing(context: RunContext, input: str) -> str:
    return (await agent.run(input, usage=context.usage)).output


agent = strict = Agent(model, system_prompt=PROMPT, tools=[refund])
structured = Agent(model, tools=[refund], output_type=Decision)
careful = Agent(model, tools=[Tool(refund, requires_approval=True)], output_type=[str, DeferredToolRequests])
team = Agent(model, tools=[billing])


async def result(prompt, agent):
    return await agent.run(prompt)
