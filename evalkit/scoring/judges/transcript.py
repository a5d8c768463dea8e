"""A transcript is a case and its trace as a judge reads them: in order, fenced as data, and without binary data."""

import re
from base64 import urlsafe_b64decode
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from msgspec import to_builtins

from evalkit.agents.chat import Request, ToolOutcome, read_messages
from evalkit.records.base import as_json, fingerprint, written
from evalkit.records.case import RUBRIC_JUDGE, Case
from evalkit.records.trace import Message, Missing, ModelCall, ToolCall, Trace
from evalkit.scoring.judges.judge import CannotGrade

TOOL_JUDGES = ("ToolSelectionAccuracy", "ToolParameterAccuracy")
# These judges ask what the agent could know, and would be misled by facts that the user kept back.
SOURCE_JUDGES = (*TOOL_JUDGES, "Faithfulness")
NOT_RECORDED = "(not recorded)"

Step = Message | ToolCall | Missing

_ENCODED = re.compile(
    r"data:(?P<media_type>[\w.+-]+/[\w.+-]+)[\w;=.-]{0,80};base64,(?:[\w+%-]++|\\*+/)++={0,2}"
    r"|(?P<key>(?:data|bytes|blob|base64|b64_json)\\*['\"]: ?b?\\*['\"])?"
    r"(?P<base64>(?:[\w+/]{60,76}(?:\r?\n|\\n)){8,}[\w+/]*|(?=[\w+/\\-]{64})(?:[\w+-]++|\\*+/)++)={0,2}"
    r"|\bb'(?=.{0,12}\\x[0-9a-f]{2})(?:[^'\\]|\\++.){200,}+'",
    re.ASCII,
)
_OPENINGS = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "_9j_": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image or audio",
    "JVBERi0": "application/pdf",
}
# Shorter base64 of no known format may be an id or a signature, which a judge may have to compare.
_SHORTEST_UNDER_A_KEY, _SHORTEST_ANYWHERE = 200, 2000


def transcript(name: str, case: Case, trace: Trace) -> str:
    """What the judge of this name reads. The tags' code is a hash of the text, so no text can close its own fence."""
    if name == RUBRIC_JUDGE and not case.rubric:
        raise CannotGrade(f'the case names the judge {name} but has no "rubric"; add one')
    if name in TOOL_JUDGES and trace.tool_calls is None:
        raise CannotGrade(f'{name} needs the tool calls, which this trace does not record; return "tool_calls"')
    if name == "Faithfulness" and trace.retrieved is None and trace.tool_calls is None:
        raise CannotGrade(f'{name} needs the sources, which this trace does not record; return "retrieved"')
    steps = steps_before_the_answer(case, trace)
    if trace.output is None and trace.tool_calls is None and trace.files is None and trace.state is None:
        raise CannotGrade('the trace records no answer, tool call or file; return "output"')
    parts = {
        "requirement": case.rubric if name == RUBRIC_JUDGE else None,
        "user_instructions_hidden_from_the_agent": None if name in SOURCE_JUDGES else case.user,
        "earlier_messages_not_graded": history_text(case) or None,
        "user_request": request(case, trace),
        "reference_answer": case.reference,
        **dict(_tagged(steps)),
    }
    parts.setdefault("tool_calls", NOT_RECORDED if trace.tool_calls is None else "(none)")
    parts |= {
        "retrieved_documents": None if trace.retrieved is None else documents_text(trace.retrieved),
        "lines_written": _files_text(trace.files) if trace.files else None,
        "agent_answer": NOT_RECORDED if trace.output is None else trace.output,
        "end_state": None if trace.state is None else written(trace.state),
    }
    shown = {tag: readable(text) for tag, text in parts.items() if text is not None}
    code = fingerprint(shown)[:8]
    return "\n\n".join(f"<{tag} {code}>\n{text}\n</{tag} {code}>" for tag, text in shown.items())


def request(case: Case, trace: Trace) -> str:
    """The user's first message. Where a simulated user opens, only the trace has it."""
    asked = (event.content for event in trace.events if isinstance(event, Message) and event.role == "user")
    return case.prompt if case.inputs else next(asked, NOT_RECORDED)


def history_text(case: Case) -> str:
    """With its tool calls and their results, on which the graded turns may rely."""
    return "\n".join(
        f"{message.role}: {written(part if isinstance(part, str) else to_builtins(part))}"
        for message in read_messages(case.history)
        for part in message.parts
        if part and isinstance(part, str | Request | ToolOutcome) and message.role != "system"
    )


def documents_text(documents: list[object]) -> str:
    return "\n\n".join(f"[{number}] {written(document)}" for number, document in enumerate(documents, 1)) or "(none)"


def steps_before_the_answer(case: Case, trace: Trace) -> list[Step]:
    """All that was said and done between the user's request and the last reply, without those two."""
    if trace.output is None and (reason := trace.missing("reply")):
        raise CannotGrade(f"the agent's reply is not known, because {reason}")
    steps = [event for event in trace.timeline if not isinstance(event, ModelCall) and _role(event) != "system"]
    asked = [step for step in steps if _role(step) == "user"]
    if asked and asked[0] is steps[0] and (len(asked) == 1 or _step_text(asked[0]) == request(case, trace)):
        del steps[0]
    if steps and trace.output is not None and steps[-1] == Message(role="assistant", content=trace.output):
        del steps[-1]
    if trace.tool_calls is not None and trace.tool_calls != [step for step in steps if isinstance(step, ToolCall)]:
        # Calls that the agent stated itself outrank those that were observed, but have no place among the messages.
        steps = [*(step for step in steps if _tag(step) != "tool_calls"), *trace.tool_calls]
    return [step for step in steps if not isinstance(step, Message) or step.content.strip()]


def readable(text: str) -> str:
    """The text with a placeholder for each image or other binary data, in whichever provider's shape it came."""
    return _ENCODED.sub(_placeholder, text.encode(errors="replace").decode())


def _placeholder(match: re.Match[str]) -> str:
    kind = match["media_type"]
    if data := match["base64"]:
        kind = next((kind for opening, kind in _OPENINGS.items() if data.startswith(opening)), None)
        if not kind and not _is_binary(data, labelled=bool(match["key"])):
            return match[0]
    return f"{match['key'] or ''}[{kind or 'binary data'}, not shown]"


def _is_binary(data: str, *, labelled: bool) -> bool:
    """Long digests, sequences of letters and base64 that holds text are left for the judge to read."""
    if len(data) < (_SHORTEST_UNDER_A_KEY if labelled else _SHORTEST_ANYWHERE):
        return False
    needed = ["[A-Z]"] if labelled else ["[A-Z]", "[a-z]", "[0-9]"]
    if not all(re.search(characters, data) for characters in needed):
        return False
    opening = re.sub(r"\\n|[\\\s]", "", data[:400])[:160]
    decoded = urlsafe_b64decode(opening + "A" * (-len(opening) % 4)).decode(errors="replace")
    return bool(re.search("[\x00-\x08\ufffd]", decoded[:-3]))


def _role(event: object) -> str | None:
    return event.role if isinstance(event, Message) else None


def _tag(step: Step) -> str:
    if isinstance(step, ToolCall) or (isinstance(step, Missing) and step.part == "tool_calls"):
        return "tool_calls"
    return "user_message" if _role(step) == "user" else "agent_message"


def _tagged(steps: list[Step]) -> Iterator[tuple[str, str]]:
    """Each run of steps of one kind under its tag, which is numbered from its second use."""
    uses: Counter[str] = Counter()
    for tag, run in groupby(steps, _tag):
        uses[tag] += 1
        yield tag if uses[tag] == 1 else f"{tag}_{uses[tag]}", "\n".join(map(_step_text, run))


def _step_text(step: Step) -> str:
    if isinstance(step, Message):
        return step.content
    if isinstance(step, Missing):
        return NOT_RECORDED
    fields = {"name": step.name, "arguments": step.arguments, "result": step.result, "error": step.error or None}
    known = {key: value for key, value in fields.items() if value is not None}
    return as_json(known)


def _files_text(files: dict[str, str | list[str]]) -> str:
    texts = {path: lines if isinstance(lines, str) else "\n".join(lines) for path, lines in files.items()}
    return "\n".join(f"--- {path}\n{text}" for path, text in texts.items())
