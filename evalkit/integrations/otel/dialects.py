"""What each instrumentation calls the things that we read. Earlier names win."""

import re
from typing import Literal

# An agent or a chain wraps other spans. A chain may be any inner part of a program, so its text is trusted less.
Kind = Literal["agent", "chain", "model", "tool", "other"]

OPENLLMETRY_KINDS: dict[str, Kind] = {"tool": "tool", "agent": "agent", "workflow": "chain", "task": "chain"}

# Attribute -> value in lower case -> kind. A value that is not listed means "other".
KINDS: dict[str, dict[str, Kind]] = {
    "gen_ai.operation.name": {
        "execute_tool": "tool",
        "invoke_agent": "agent",
        "invoke_workflow": "agent",
        "invoke_swarm": "agent",
        "invoke_graph": "agent",
        "chat": "model",
        "chat.completions": "model",
        "generate_content": "model",
        "text_completion": "model",
        "call_llm": "model",
    },
    "openinference.span.kind": {"tool": "tool", "agent": "agent", "chain": "chain", "llm": "model"},
    "traceloop.span.kind": OPENLLMETRY_KINDS,
    "ioa_observe.span.kind": OPENLLMETRY_KINDS,
    "llm.request.type": {"chat": "model", "completion": "model"},
    "ai.operationId": {
        "ai.toolcall": "tool",
        "ai.generatetext": "agent",
        "ai.streamtext": "agent",
        "ai.generatetext.dogenerate": "model",
        "ai.streamtext.dostream": "model",
    },
}

# Older instrumentations state no kind. Their span names, or an attribute that only one kind has, give it away.
KIND_BY_NAME: dict[str, Kind] = {
    "execute_tool": "tool",
    "invoke_agent": "agent",
    "agent_run": "agent",
    "call_llm": "model",
    "claude_code.interaction": "agent",
    "claude_code.llm_request": "model",
    "claude_code.tool": "tool",
}
KIND_BY_ATTRIBUTE: dict[str, Kind] = {
    "gen_ai.tool.name": "tool",
    "final_result": "agent",
    "all_messages_events": "agent",
    "pydantic_ai.all_messages": "agent",
    "gen_ai.agent.tools": "agent",
    "gen_ai.request.model": "model",
    "gen_ai.input.messages": "model",
    "gen_ai.output.messages": "model",
    "gen_ai.usage.input_tokens": "model",
    "gen_ai.usage.prompt_tokens": "model",
    "gen_ai.completion.0.role": "model",
}

# Spans that claim to be tool calls: ADK's summary of parallel calls, and the OpenAI Agents SDK's handoffs.
NOT_A_TOOL = re.compile(r"\(merged( tools)?\)|handoff( to .*)?")
# What frameworks offer a model as tools, but never run: handoffs and structured answers.
NEVER_RUN = ("transfer_to_", "final_result")

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

CASE_ID = ("evalkit.case_id",)
DRAW = ("evalkit.draw",)
SESSION = (
    "session.id",
    "gen_ai.conversation.id",
    "traceloop.association.properties.session_id",
    "gcp.vertex.agent.session_id",
)

MODEL = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "ai.model.id")
FINISH_REASON = (
    "gen_ai.response.finish_reasons",
    "ai.response.finishReason",
    "llm.finish_reason",
    "gen_ai.completion.0.finish_reason",
)
INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt", "input_tokens")
OUTPUT_TOKENS = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "output_tokens",
)
COST = ("operation.cost", "gen_ai.usage.cost", "gen_ai.cost.total_cost", "llm.cost.total")
# The keys of a provider's usage, and the attributes that stand for each.
USAGE = {
    "input_tokens": INPUT_TOKENS,
    "output_tokens": OUTPUT_TOKENS,
    "total_tokens": ("gen_ai.usage.total_tokens", "llm.token_count.total", "llm.usage.total_tokens"),
    "cached_tokens": ("gen_ai.usage.cache_read.input_tokens", "llm.token_count.prompt_details.cache_read"),
    "cache_read_input_tokens": ("gen_ai.usage.cache_read_input_tokens", "cache_read_tokens"),
    "cache_creation_input_tokens": (
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "cache_creation_tokens",
    ),
    "cost": COST,
}
COST_PARTS = ("gen_ai.usage.input_cost", "gen_ai.usage.output_cost", "llm.cost.prompt", "llm.cost.completion")

# Messages: whole lists, then prefixes of lists flattened into one attribute a field.
INPUT_MESSAGES = ("gen_ai.input.messages", "gcp.vertex.agent.llm_request", "ai.prompt.messages", "gen_ai.prompt")
OUTPUT_MESSAGES = ("gen_ai.output.messages", "gcp.vertex.agent.llm_response", "gen_ai.completion")
FLAT_INPUT_MESSAGES = ("llm.input_messages.", "gen_ai.prompt.")
FLAT_OUTPUT_MESSAGES = ("llm.output_messages.", "gen_ai.completion.")
# OpenInference puts one of these after each index; they say nothing.
FLAT_FILLERS = ("message", "message_content", "tool_call")

# What went into and came out of a span of any kind.
INPUT = (
    "input.value",
    "traceloop.entity.input",
    "ioa_observe.entity.input",
    "gen_ai.task.input",
    "ai.prompt",
    "user_prompt",
)
OUTPUT = (
    "final_result",
    "output.value",
    "traceloop.entity.output",
    "ioa_observe.entity.output",
    "gen_ai.task.output",
    "gen_ai.output",
    "ai.response.text",
)

TOOL_NAME = (
    "gen_ai.tool.name",
    "tool.name",
    "traceloop.entity.name",
    "ioa_observe.entity.name",
    "ai.toolCall.name",
    "tool_name",
)
# A span of no kind that we know, but with one of these, may be a tool call in a dialect that we do not read.
TOOL_HINTS = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "mcp.tool.name")
TOOL_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id")
TOOL_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "gcp.vertex.agent.tool_call_args",
    "tool_arguments",
    "gen_ai.tool.args",
    "ai.toolCall.args",
    *INPUT,
)
TOOL_RESULT = (
    "gen_ai.tool.call.result",
    "gcp.vertex.agent.tool_response",
    "tool_response",
    "ai.toolCall.result",
    *OUTPUT,
)
TOOL_STATUS = ("gen_ai.tool.status", "tool.status")

# The keys of the object that LangChain hooks put around a value.
WRAPPED_VALUE = ("inputs", "outputs", "output")
# What instrumentations write in place of content that they were told not to capture.
NOT_CAPTURED = ("__REDACTED__", "<elided>", "<REDACTED>", "[REDACTED]", "<not serializable>")
