"""A conversation, as a list of chat messages, read as one trace."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalkit.agents.values import (
    Json,
    as_amount,
    as_count,
    as_list,
    as_name,
    as_object,
    as_text,
    at,
    decoded,
    first,
    known_sum,
    objects_in,
)
from evalkit.records.errors import InputError
from evalkit.records.trace import ToolCall, Trace

CHAT_ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool", "developer": "system"}
LANGCHAIN_TYPES = ("human", "ai", "system", "tool")
TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "server_tool_call", "tool-call")
CALL_ITEMS = (
    "function_call",
    "custom_tool_call",
    "mcp_call",
    "web_search_call",
    "file_search_call",
    "tool_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "computer_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
)
OUTCOME_SUFFIXES = ("tool_result", "tool_call_response", "tool-result", "_call_output")
# Bedrock and Gemini have no `type`: a part's one key says what it is.
CALL_KEYS = ("toolUse", "function_call", "functionCall")
OUTCOME_KEYS = ("toolResult", "function_response", "functionResponse")
ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")


class Request(Struct):
    """A tool call that a model asked for."""

    id: str | None
    name: str
    arguments: Any


class Outcome(Struct):
    """What a tool gave back."""

    id: str | None
    name: str | None
    result: Any
    error: str | bool | None = None


Part = str | Request | Outcome


class Message(Struct):
    """`continues` marks a Responses item, which is one of several that a single reply may hold."""

    role: str
    parts: list[Part]
    continues: bool = False

    @property
    def requests(self) -> list[Request]:
        return [part for part in self.parts if isinstance(part, Request)]

    @property
    def outcomes(self) -> list[Outcome]:
        return [part for part in self.parts if isinstance(part, Outcome)]

    @property
    def text(self) -> str | None:
        """What it says after its last tool call or result; words before a call only announce it."""
        closing: list[str] = []
        for part in self.parts:
            if isinstance(part, str):
                closing.append(part)
            else:
                closing.clear()
        return ("" if self.role == "assistant" else "\n").join(closing) if closing else None


def read_messages(values: Any) -> list[Message]:
    """The messages in a list, leaving out whatever is not one."""
    return [message for value in as_list(values) if (message := read_message(value))]


def read_message(value: Any) -> Message | None:
    fields = as_object(value)
    if "lc" in fields or fields.keys() in ({"type", "data"}, {"kwargs"}):
        fields = as_object(first(fields, "kwargs", "data"))
    kind = as_text(fields.get("type")) or ""
    role = as_text(fields.get("role")) or (kind if kind in LANGCHAIN_TYPES and "content" in fields else None)
    if role is None:
        return _responses_item(kind, fields)
    role = OTHER_ROLE_NAMES.get(role.lower(), role.lower())
    parts = read_parts(first(fields, "parts", "content", "contents", "refusal"))
    if role == "tool" and all(isinstance(part, str) for part in parts):
        return Message(role, [read_outcome(fields)])
    calls = objects_in(decoded(fields.get("tool_calls"))) or objects_in([fields.get("function_call")])
    if calls:
        parts = [part for part in parts if not isinstance(part, Request)] + [read_request(call) for call in calls]
    return Message(role, parts)


def read_parts(content: Any) -> list[Part]:
    blocks = content if isinstance(content, list) else [content]
    return [part for block in blocks if (part := _part(block)) is not None]


def read_request(fields: Json) -> Request:
    function = as_object(first(fields, "function", "custom")) or fields
    name = as_name(first(function, "name", "toolName", "tool_name")) or ""
    arguments = first(function, "arguments", "input", "args", "action", "server_tool_call")
    return Request(as_name(first(fields, *ID_KEYS)), name, {} if arguments == "" else decoded(arguments))


def read_outcome(fields: Json) -> Outcome:
    result = first(fields, "content", "output", "response", "result", "parts", "contents", "server_tool_call_response")
    failed = fields.get("is_error") is True or fields.get("status") in ("error", "failed")
    error = as_text(fields.get("error")) or failed or None
    return Outcome(as_name(first(fields, *ID_KEYS)), as_name(fields.get("name")), plain_result(result), error)


def plain_result(result: Any) -> Any:
    """A result made only of text blocks as its text, and any other as it is."""
    texts = [_block_text(block) for block in as_list(result) if as_object(block).keys() <= {"type", "text", "content"}]
    if texts and len(texts) == len(result) and None not in texts:
        return "\n".join(filter(None, texts))
    return result


def _part(block: Any) -> Part | None:
    if not isinstance(block, dict):
        return as_text(block)
    kind = as_text(block.get("type")) or ""
    if kind in CALL_TYPES:
        return read_request(block)
    if kind.endswith(OUTCOME_SUFFIXES):
        return read_outcome(block)
    if call := as_object(first(block, *CALL_KEYS)):
        return read_request(call)
    if outcome := as_object(first(block, *OUTCOME_KEYS)):
        return read_outcome(outcome)
    return _block_text(block)


def _block_text(block: Any) -> str | None:
    if at(block, "type") not in TEXT_TYPES or at(block, "thought"):
        return None
    return as_text(first(as_object(block), "text", "content", "refusal"))


def _responses_item(kind: str, fields: Json) -> Message | None:
    if kind.endswith("_call_output"):
        return Message("tool", [read_outcome(fields)])
    if kind not in CALL_ITEMS:
        return None
    request = read_request({"name": kind.removesuffix("_call"), **fields})
    if kind == "function_call" or fields.get("call_id"):
        return Message("assistant", [request], continues=True)
    # The provider ran this tool itself, so the item holds the outcome too.
    return Message("assistant", [request, read_outcome(fields)])


class CallLog:
    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self._steps: dict[Hashable, int] = {}
        self._waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
        self._answered: set[int] = set()

    def request(self, request: Request, group: Hashable, outcome: Outcome | None = None) -> None:
        """Add a call, with its outcome if that is known already. Calls with equal `group` were issued together."""
        step = self._steps.setdefault(group, len(self._steps))
        index = len(self.calls)
        for key in {request.id, request.name, None}:
            waiting = self._waiting[key]
            # Ids get reused, and an outcome never belongs to an earlier step's call when a later one fits.
            if waiting and self.calls[waiting[-1]].step != step:
                waiting.clear()
            waiting.append(index)
        self.calls.append(ToolCall(name=request.name, arguments=request.arguments, step=step))
        if outcome:
            self._finish(index, outcome)

    def answer(self, outcome: Outcome) -> None:
        """Give an outcome to the waiting call with its id, or failing that its name. Repeats are ignored."""
        waiting = self._waiting[outcome.id or outcome.name]
        while waiting and waiting[0] in self._answered:
            waiting.popleft()
        if waiting:
            self._finish(waiting.popleft(), outcome)

    def _finish(self, index: int, outcome: Outcome) -> None:
        self._answered.add(index)
        self.calls[index] = replace(self.calls[index], result=outcome.result, error=outcome.error)

    @property
    def last_is_waiting(self) -> bool:
        return bool(self.calls) and len(self.calls) - 1 not in self._answered


class NoReply(InputError):
    """None of the messages is the assistant's."""


def trace_from_messages(messages: Sequence[Any]) -> Trace:
    """Read OpenAI chat messages, Responses items or Anthropic messages, as dicts or as their SDK's objects."""
    documents = [message.model_dump() if hasattr(message, "model_dump") else message for message in messages]
    conversation = _conversation(documents)
    log = log_calls(conversation)
    usages = [as_object(first(document, "usage", "usage_metadata")) for document in documents]
    models = [as_name(document.get("model")) for document in documents]
    return Trace(
        prompt=next(iter(user_texts(conversation)), None),
        output=_answer(conversation, log),
        tool_calls=log.calls,
        input_tokens=known_sum(as_count(first(usage, "input_tokens", "prompt_tokens")) for usage in usages),
        output_tokens=known_sum(as_count(first(usage, "output_tokens", "completion_tokens")) for usage in usages),
        cost_usd=known_sum(as_amount(usage.get("cost")) for usage in usages),
        model=next(filter(None, reversed(models)), None),
    )


def user_texts(conversation: list[Message]) -> list[str]:
    return [text for message in conversation if message.role == "user" and (text := message.text)]


def log_calls(conversation: list[Message]) -> CallLog:
    log = CallLog()
    group = 0
    continuing = False
    for message in conversation:
        if not (continuing and message.continues):
            group += 1
        continuing = message.continues
        for part in message.parts:
            if isinstance(part, Request):
                log.request(part, group)
            elif isinstance(part, Outcome):
                log.answer(part)
                group += 1
    return log


def _conversation(documents: list[Any]) -> list[Message]:
    messages = [read_message(document) for document in documents]
    if not any(message and message.role == "assistant" and message.parts for message in messages):
        raise NoReply("the messages hold no reply from the assistant; record the conversation after the agent ran")
    for number, (message, document) in enumerate(zip(messages, documents, strict=True), 1):
        if message is None and at(document, "type") is None:
            raise InputError(f'message {number} is not a chat message; write {{"role": ..., "content": ...}}')
        if message and not all(request.name for request in message.requests):
            raise InputError(f"message {number} has a tool call without a name; record the name of each tool")
    return [message for message in messages if message]


def _answer(conversation: list[Message], log: CallLog) -> str | None:
    """The assistant's last words, unless it was stopped while waiting for a tool."""
    for message in reversed(conversation):
        if message.role != "assistant":
            continue
        if message.text is not None:
            return message.text
        if message.requests and log.last_is_waiting:
            return None
        if before_calls := "".join(part for part in message.parts if isinstance(part, str)):
            return before_calls
    return None
