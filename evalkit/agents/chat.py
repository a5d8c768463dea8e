"""Chat messages, read into one shape from those of every provider and framework.

What it does not understand becomes an `Unread` part, so that it is never taken for nothing having happened.
"""

import re
from typing import Any

from msgspec import Struct

from evalkit.agents.values import Json, as_list, as_name, as_object, as_text, at, decoded, first, objects_in

CHAT_ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool", "developer": "system"}
LANGCHAIN_TYPE = re.compile(r"(human|ai|system|tool|function(?=message|$))(?:message(?:chunk)?)?", re.IGNORECASE)

TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "server_tool_call", "tool-call")
# A stream may break off, and a model may write nonsense, before a call has its name.
UNFINISHED_CALL_TYPES = ("invalid_tool_call", "tool_call_chunk", "server_tool_call_chunk")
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
OUTCOME_SUFFIXES = ("tool_result", "tool_call_response", "tool-result", "tool-error", "function_result", "_call_output")
# Bedrock and Gemini have no `type`: a part's one key says what it is.
CALL_KEYS = ("toolUse", "function_call", "functionCall")
OUTCOME_KEYS = ("toolResult", "function_response", "functionResponse")
ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
FINISH_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status")

HARMLESS = re.compile(
    r"(?:redacted[_-]|text_)?(?:reasoning|thinking|thought).*"
    r"|(?:input_|output_)?(?:image|audio|video|file|document)(?:_?(?:url|file|data))?|inline_?data|blob|uri|text-plain"
    r"|(?:source|citation|data-).*|step-(?:start|finish)|usage|cachePoint|compaction.*|container_upload"
    r"|mcp_list_tools|mcp_tool_listing|mcp_approval_response|tool_search_output|remove|ping|heartbeat|keep.?alive",
    re.IGNORECASE,
)
CUT_OFF = re.compile(
    r"length|max_(?:output_)?tokens|model_context_window_exceeded|incomplete|in_progress|pause_turn|aborted"
    r"|cancell?ed|error|failed|content.filter(?:ed)?|safety|recitation|malformed_function_call",
    re.IGNORECASE,
)
NAMES_A_CALL = re.compile(r"tool|call|function|invocation|^arg(?:ument)?s$", re.IGNORECASE)
LISTS_CALLS = re.compile(
    r"(?:tool|function)s?.?(?:call|use|invocation|request|execution)|intermediate_steps", re.IGNORECASE
)
BOOKKEEPING = re.compile(r"type|.*(?:id|time|timestamp|usage)|index|created|model|object", re.IGNORECASE)
TEXT_KEYS = ("text", "content", "delta", "message", "output", "answer", "reply", "response", "value", "token")
READ_CALL_KEYS = ("tool_calls", "toolCalls", "invalid_tool_calls", "tool_call_chunks", "toolInvocations", *CALL_KEYS)


class Request(Struct):
    """A tool call that a model asked for."""

    id: str | None
    name: str
    arguments: Any


class ToolOutcome(Struct):
    """What a tool gave back."""

    id: str | None
    name: str | None
    result: Any
    error: str | bool | None = None


class Unread(Struct):
    """Something in a shape that we do not know. It may hide a call, and with `may_be_reply` also words."""

    kind: str
    may_be_reply: bool = False

    @property
    def reason(self) -> str:
        return f'the agent\'s output holds "{self.kind}", which evalkit cannot read'


Part = str | Request | ToolOutcome | Unread


class ChatMessage(Struct):
    """One message of any provider's, as a list of parts.

    Attributes:
        continues: It is a Responses item, one of several that a single reply may hold.
        cut_off: The provider's reason for ending it early, if it did.
    """

    role: str
    parts: list[Part]
    continues: bool = False
    cut_off: str | None = None

    @property
    def requests(self) -> list[Request]:
        return [part for part in self.parts if isinstance(part, Request)]

    @property
    def outcomes(self) -> list[ToolOutcome]:
        return [part for part in self.parts if isinstance(part, ToolOutcome)]

    @property
    def unread(self) -> list[Unread]:
        return [part for part in self.parts if isinstance(part, Unread)]

    @property
    def text(self) -> str | None:
        """What it says after its last tool call or result. Words before a call only announce it."""
        closing: list[str] = []
        for part in self.parts:
            if isinstance(part, str):
                closing.append(part)
            elif not isinstance(part, Unread):
                closing.clear()
        return ("" if self.role == "assistant" else "\n").join(closing) if closing else None


def read_messages(values: Any) -> list[ChatMessage]:
    """The messages in a list, leaving out whatever is not one."""
    return [message for value in as_list(values) if (message := read_message(value))]


def read_message(value: Any) -> ChatMessage | None:
    fields = message_fields(value)
    kind = as_text(fields.get("type")) or ""
    role = as_text(fields.get("role"))
    if role is None and "content" in fields and (langchain := LANGCHAIN_TYPE.fullmatch(kind)):
        role = langchain[1]
    if role is None:
        return _responses_item(kind, fields)
    role = OTHER_ROLE_NAMES.get(role.lower(), role.lower())
    content = fields.get("parts") or first(fields, "content", "contents", "refusal", "parts")
    if isinstance(content, dict) and "parts" in content:  # Mastra nests a message in the content.
        return read_message(content | {"role": role})
    parts = read_parts(content)
    if role == "tool" and not any(isinstance(part, Request | ToolOutcome) for part in parts):
        # The id of LangChain's FunctionMessage is its own, and not its call's.
        return ChatMessage(role, [read_outcome(fields | {"id": None} if kind == "function" else fields)])
    if role not in ("system", "user", "tool"):
        parts = _with_listed_calls(parts, fields)
        if not parts and (spoken := as_text(at(fields, "audio", "transcript"))):
            parts = [spoken]
        if not parts and isinstance(content, list):
            parts = [""]
    return ChatMessage(role, parts, cut_off=cut_off(fields) or cut_off(as_object(fields.get("response_metadata"))))


def message_fields(value: Any) -> Json:
    """A message's own fields, without the wrapping that LangChain's serialisers put around them."""
    fields = as_object(value)
    if "lc" in fields or fields.keys() in ({"type", "data"}, {"kwargs"}):
        class_name = next(reversed(as_list(fields.get("id"))), fields.get("type"))
        return {"type": class_name} | as_object(first(fields, "kwargs", "data"))
    return fields


def cut_off(fields: Json) -> str | None:
    """The finish reason among these fields, if it says that the model did not get to the end."""
    reasons = (as_text(fields.get(key)) for key in FINISH_KEYS)
    return next((reason for reason in reasons if reason and CUT_OFF.fullmatch(reason)), None)


def read_parts(content: Any) -> list[Part]:
    """Vercel keeps each result in its call's part. Here they follow the step's last call, as in other formats."""
    blocks = content if isinstance(content, list) else [content]
    has_steps = any(at(block, "type") == "step-start" for block in blocks)
    parts: list[Part] = []
    results: list[Part] = []
    for block in blocks:
        if at(block, "type") == "step-start":
            parts, results = parts + results, []
        found = _parts(block)
        if has_steps and len(found) == 2:
            results.append(found.pop())
        elif found and isinstance(found[0], str):
            parts, results = (parts + results if results else parts), []
        parts += found
    return parts + results


def read_request(fields: Json) -> Request:
    function = as_object(first(fields, "function", "custom")) or fields
    name = as_name(first(function, "name", "toolName", "tool_name")) or ""
    arguments = first(function, "arguments", "input", "args", "action", "server_tool_call")
    return Request(as_name(first(fields, *ID_KEYS)), name, {} if arguments == "" else decoded(arguments))


def read_outcome(fields: Json) -> ToolOutcome:
    result = first(fields, "content", "output", "response", "result", "parts", "contents", "server_tool_call_response")
    failed = first(fields, "is_error", "isError") is True or fields.get("status") in ("error", "failed")
    error = as_text(first(fields, "error", "errorText")) or failed or None
    return ToolOutcome(as_name(first(fields, *ID_KEYS)), as_name(fields.get("name")), plain_result(result), error)


def plain_result(result: Any) -> Any:
    """A result made only of text blocks as its text, and any other as it is."""
    texts = [_block_text(block) for block in as_list(result) if as_object(block).keys() <= {"type", "text", "content"}]
    if texts and len(texts) == len(result) and None not in texts:
        return "\n".join(filter(None, texts))
    return result


def unread(value: Any) -> list[Unread]:
    """What to record for a part, an item or an event that no reader knows: nothing, if it can hide nothing."""
    if not isinstance(value, dict):
        return [] if value is None else [Unread(type(value).__name__, may_be_reply=True)]
    filled = {key: item for key, item in value.items() if item not in (None, "", [], {})}
    kind = as_text(value.get("type"))
    if kind and HARMLESS.fullmatch(kind):
        return []
    keys = [key for key in filled if not (BOOKKEEPING.fullmatch(key) or (kind is None and HARMLESS.fullmatch(key)))]
    is_call = any(map(NAMES_A_CALL.search, [kind or "", *keys]))
    has_words = any(key in TEXT_KEYS or " " in (as_text(filled[key]) or "") for key in keys)
    return [Unread(kind or keys[0], may_be_reply=has_words and not is_call)] if keys or is_call else []


def lists_calls(key: str, value: Any) -> bool:
    """Whether a field looks like a list of calls. LangChain's own tables about them start with underscores."""
    return bool(value and isinstance(value, list | dict) and not key.startswith("_") and LISTS_CALLS.search(key))


def _parts(block: Any) -> list[Part]:
    if not isinstance(block, dict):
        return [block] if isinstance(block, str) else [*unread(block)]
    kind = as_text(block.get("type")) or ""
    if not kind or kind in CALL_KEYS + OUTCOME_KEYS or kind == "text":
        if call := as_object(first(block, *CALL_KEYS)):
            return [read_request(call)]
        if outcome := as_object(first(block, *OUTCOME_KEYS)):
            return [read_outcome(outcome)]
    if kind in CALL_TYPES:
        return [read_request(block)]
    if kind in UNFINISHED_CALL_TYPES:
        return [_unfinished_call(block)]
    if kind.endswith(OUTCOME_SUFFIXES):
        return [read_outcome(block)]
    if item := _responses_item(kind, block):
        return item.parts
    if kind == "non_standard":  # LangChain's wrapper around a provider's own block
        return _parts(block.get("value"))
    if kind == "dynamic-tool" or (kind.startswith("tool-") and not kind.startswith("tool-approval-")):
        return _invocation(block)
    if (text := _block_text(block)) is not None:
        return [text]
    return [] if block.get("thought") else [*unread(block)]


def _block_text(block: Any) -> str | None:
    if at(block, "type") not in TEXT_TYPES or at(block, "thought"):
        return None
    return as_text(first(as_object(block), "text", "content", "refusal"))


def _unfinished_call(fields: Json) -> Request | Unread:
    request = read_request(fields)
    return request if request.name else Unread("tool call without a name")


def _invocation(block: Json) -> list[Part]:
    """Vercel's part for a call and its result. Version 4 nests it, and version 5 has the tool's name in its type."""
    fields = as_object(block.get("toolInvocation")) or block
    if "toolCallId" not in fields and "state" not in fields:
        return [*unread(block)]
    kind = as_text(fields.get("type")) or "tool-invocation"
    named = {} if kind in ("tool-invocation", "dynamic-tool") else {"name": kind.removeprefix("tool-")}
    request, outcome = _unfinished_call(named | fields), read_outcome(fields)
    has_ended = fields.get("state") in ("result", "output-available") or outcome.result is not None or outcome.error
    return [request, outcome] if has_ended else [request]


def _with_listed_calls(parts: list[Part], fields: Json) -> list[Part]:
    """Add the calls that are kept beside the content. A call may be in both places, and then counts once."""
    extra = as_object(fields.get("additional_kwargs"))
    if not fields.get("parts"):
        parts = [part for each in objects_in(fields.get("toolInvocations")) for part in _invocation(each)] + parts
    if not any(isinstance(part, Request) for part in parts):
        parts = read_parts(extra.get("tool_outputs")) + parts
    listed = (
        _calls(fields, "tool_calls", "toolCalls") + _calls(fields, "invalid_tool_calls")
        or _calls(fields, "tool_call_chunks")
        or _calls(extra, "tool_calls")
        or _calls(fields, *CALL_KEYS)
        or _calls(extra, *CALL_KEYS)
    )
    places = {index: part for index, part in enumerate(parts) if isinstance(part, Request)}
    for call in listed:
        twin = next((index for index, part in places.items() if _is_same_call(part, call)), None)
        if twin is None:
            parts.append(call)
        else:
            parts[twin] = call
            del places[twin]
    elsewhere = [
        key for key, value in (extra | fields).items() if key not in READ_CALL_KEYS and lists_calls(key, value)
    ]
    return parts + [Unread(key) for key in elsewhere]


def _calls(fields: Json, *keys: str) -> list[Request | Unread]:
    value = decoded(next(filter(None, map(fields.get, keys)), None))
    read = read_request if keys[0] == "tool_calls" else _unfinished_call
    calls = value if isinstance(value, list) else [value] if value else []
    return [read(call) if isinstance(call, dict) else Unread(keys[0]) for call in calls]


def _is_same_call(one: Request, other: Request | Unread) -> bool:
    return isinstance(other, Request) and (one.id == other.id if one.id and other.id else one.name == other.name)


def _responses_item(kind: str, fields: Json) -> ChatMessage | None:
    if kind.endswith("_call_output"):
        return ChatMessage("tool", [read_outcome(fields)])
    if kind not in CALL_ITEMS:
        return None
    request = read_request({"name": kind.removesuffix("_call"), **fields})
    if kind == "function_call" or fields.get("call_id"):
        return ChatMessage("assistant", [request], continues=True)
    # The provider ran this tool itself, so the item holds the outcome too.
    return ChatMessage("assistant", [request, read_outcome(fields)])
