"""Google ADK: eval sets, and the older files whose list is the turns of one case."""

from pathlib import Path
from typing import Any

from evalkit.agents.messages import Request, read_parts, read_request
from evalkit.agents.values import Json, as_name, as_object, as_text, at, first, objects_in
from evalkit.integrations.importers.draft import Draft
from evalkit.integrations.importers.rows import Row
from evalkit.store.parsing import read_json_values

MATCHES = {"IN_ORDER": "in_order", "1": "in_order", "ANY_ORDER": "any_order", "2": "any_order"}
BOOKKEEPING = ("invocation_id", "invocationId", "creation_timestamp", "creationTimestamp")
USER_CONTENT = ("user_content", "userContent")
FINAL_RESPONSE = ("final_response", "finalResponse")
INTERMEDIATE = ("intermediate_data", "intermediateData")
EVAL_ID = ("eval_id", "evalId")
TOOL_USES = ("tool_uses", "toolUses")
EVENTS = ("invocation_events", "invocationEvents")


def is_case(value: Any) -> bool:
    return first(as_object(value), *EVAL_ID) is not None or any(map(is_old_turn, objects_in(at(value, "data"))))


def is_old_turn(value: Any) -> bool:
    return {"query", "expected_tool_use"} <= as_object(value).keys()


def read_criterion(path: Path) -> Json:
    """How the `test_config.json` beside the file compares trajectories. ADK's default is exactly, with arguments."""
    config = path.with_name("test_config.json")
    values = [value for _, value in read_json_values(config)] if config.is_file() else []
    return as_object(at(values[0], "criteria", "tool_trajectory_avg_score")) if values else {}


def read(row: Row, criterion: Json) -> Draft:
    fields = as_object(row.value)
    draft = Draft(row.place, case_id=as_name(first(fields, *EVAL_ID, "name")))
    turns = objects_in(fields.get("conversation")) or [_from_old(turn) for turn in objects_in(fields.get("data"))]
    draft.lose_keys(fields, known=(*EVAL_ID, "name", "conversation", "data", *BOOKKEEPING))
    if turns:
        _read_turn(draft, turns[0], criterion)
        draft.lose_turns(_text(first(turn, *USER_CONTENT)) for turn in turns[1:])
    return draft


def _from_old(turn: Json) -> Json:
    rest = {key: value for key, value in turn.items() if key not in ("query", "reference", "expected_tool_use")}
    uses = [
        {"name": use.get("tool_name"), "args": use.get("tool_input")}
        for use in objects_in(turn.get("expected_tool_use"))
    ]
    return rest | {
        "user_content": {"parts": [{"text": turn.get("query")}]},
        "final_response": {"parts": [{"text": turn.get("reference")}]},
        "intermediate_data": {"tool_uses": uses} if "expected_tool_use" in turn else None,
    }


def _read_turn(draft: Draft, turn: Json, criterion: Json) -> None:
    draft.prompt = _text(first(turn, *USER_CONTENT))
    for part in objects_in(at(first(turn, *USER_CONTENT), "parts")):
        draft.lose_keys(part, known=("text",))
    if reference := _text(first(turn, *FINAL_RESPONSE)):
        draft.add({"reference": reference}, "the expected answer")
    rubrics = [as_text(at(rubric, "rubric_content", "text_property")) for rubric in objects_in(turn.get("rubrics"))]
    draft.requirements += filter(None, rubrics)
    if isinstance(data := first(turn, *INTERMEDIATE), dict):
        steps = [_step(request, criterion) for request in _requests(data)]
        match = MATCHES.get(str(first(criterion, "match_type", "matchType")).upper(), "exact")
        draft.add({"expected_trajectory": steps, "trajectory_match": match}, "the expected tools")
        draft.lose_keys(data, known=(*TOOL_USES, *EVENTS))
    read_rubrics = ("rubrics",) if all(rubrics) else ()
    draft.lose_keys(turn, known=(*USER_CONTENT, *FINAL_RESPONSE, *INTERMEDIATE, *BOOKKEEPING, *read_rubrics))


def _requests(data: Json) -> list[Request]:
    events = objects_in(first(data, *EVENTS))
    parts = [part for event in events for part in read_parts(at(event, "content", "parts"))]
    uses = [read_request(use) for use in objects_in(first(data, *TOOL_USES))]
    return uses + [part for part in parts if isinstance(part, Request)]


def _step(request: Request, criterion: Json) -> Any:
    if first(criterion, "ignore_args", "ignoreArgs"):
        return request.name
    return {"name": request.name, "arguments": request.arguments or {}, "match": "equals"}


def _text(content: Any) -> str:
    return "\n".join(part for part in read_parts(at(content, "parts")) if isinstance(part, str))
