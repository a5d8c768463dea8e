"""Everything that can be found wrong with `[agent]` before a call is paid for."""

import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from evalkit.agents.http_client import is_web_address
from evalkit.agents.session import TAKE_VARIABLES, expand_variables, fill, find_program, unset_variables
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings
from evalkit.store.patterns import compile_pattern

KINDS = ("python", "command", "http", "preset", "agentcore")
PROBES = ("ready_url", "ready_command", "ready_file")
ONLY_WITH = {
    **dict.fromkeys(("request", "headers", "answer", "tool_calls"), ("http", "agentcore")),
    **dict.fromkeys(("repository", "setup"), ("preset", "workspace")),
    **dict.fromkeys(("args", "model"), ("preset",)),
    "workspace": ("command", "preset"),
}
INTERPRETER = re.compile(r"(ba|da|z|k|fi)?sh|python[\d.]*|node|perl|ruby")


def agent_problems(settings: AgentSettings, folder: Path) -> list[str]:
    return [
        *_key_problems(settings),
        *_span_problems(settings),
        *_proxy_problems(settings),
        *_value_problems(settings, folder),
    ]


def why_it_forgets(settings: AgentSettings, folder: Path, case: Case) -> str | None:
    """Why a program or a service cannot hold this case's conversation, with the line to write. None if it can."""
    if settings.python or not case.is_conversation:
        return None
    if settings.is_coding_agent:
        return "a coding agent takes one prompt; write the task as the case's input"
    sent = f"{settings.request} {settings.http}"
    if "{messages}" in (settings.command or sent):
        return None
    if settings.command:
        line = f"command = {json.dumps([*settings.command, '{messages}'])}"
        scripts = [folder / word for word in settings.command if len(word) < 200 and (folder / word).is_file()]
        reads_id = any(b"EVALKIT_SESSION_ID" in code for code in (line.encode(), *map(Path.read_bytes, scripts)))
    else:
        line, reads_id = 'request = { messages = "{messages}" }', bool(settings.agentcore)
    if case.history:
        return f"the agent is never sent the case's history; in [agent], write {line}"
    if reads_id or "{session_id}" in f"{settings.command} {sent} {settings.headers}":
        return None
    return f'the agent cannot remember a turn; in [agent], write {line}, or send "{{session_id}}" if it keeps its own'


def _key_problems(settings: AgentSettings) -> Iterator[str]:
    kinds = _given(settings, KINDS)
    if len(kinds) != 1:
        yield f"has {' and '.join(kinds) or 'no kind of agent'}; give exactly one of {', '.join(KINDS)}"
        return
    if not (settings.isolate or settings.python):
        yield "isolate works only with python; remove it"
    for key in _given(settings, tuple(ONLY_WITH)):
        if not _given(settings, ONLY_WITH[key]):
            yield f"{key} works only with {' or '.join(ONLY_WITH[key])}; remove it"
    if len(probes := _given(settings, PROBES)) > 1:
        yield f"has {' and '.join(probes)}; keep one way to tell that the agent is ready"
    if settings.serve and not (probes or settings.http):
        yield f"serve needs a way to tell that it is ready; add one of {', '.join(PROBES)}"


def _span_problems(settings: AgentSettings) -> Iterator[str]:
    if (spans := settings.spans) is None:
        return
    if settings.is_coding_agent:
        yield "spans are not read from a coding agent, whose own events make the trace; remove [agent.spans]"
    if spans.file and spans.port:
        yield "spans has file and port; keep file to read a collector's output, or port to receive spans"
    if settings.http and not (spans.file or spans.port or settings.deploy or settings.serve):
        yield "spans needs a port or a file that the running agent exports to; or let serve start the agent"
    if settings.python and not find_spec("opentelemetry.sdk"):
        yield "spans of a Python agent are read through the OpenTelemetry SDK; install opentelemetry-sdk"


def _proxy_problems(settings: AgentSettings) -> Iterator[str]:
    if settings.proxy and (settings.agentcore or (settings.http and not (settings.serve or settings.deploy))):
        yield "proxy works only with an agent that evalkit starts on this machine; add serve, or remove [agent.proxy]"
    for pattern in settings.proxy.ignore if settings.proxy else ():
        try:
            compile_pattern(pattern)
        except InputError as error:
            yield f"proxy.ignore: {error}"


def _value_problems(settings: AgentSettings, folder: Path) -> Iterator[str]:
    for key in TAKE_VARIABLES:
        for name in unset_variables(str(getattr(settings, key))):
            yield f"{key} uses ${{{name}}}, but that environment variable is not set; set it"
    yield from _program_problems(settings, folder)
    for key in _given(settings, ("http", "ready_url")):
        yield from _url_problems(key, settings)
    if settings.command:
        yield from _script_problems(settings.command)
    if settings.http or settings.agentcore:
        yield from _request_problems(settings)


def _given(settings: AgentSettings, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if getattr(settings, key)]


def _program_problems(settings: AgentSettings, folder: Path) -> Iterator[str]:
    """A deploy may build the other programs, and a workspace has its own paths."""
    keys = ("deploy",) if settings.deploy else ("command", "serve", "ready_command", "teardown")
    for key in _given(settings, keys):
        program = getattr(settings, key)[0]
        if key == "command" and settings.workspace:
            continue
        if find_program(folder.absolute() / program if "/" in program else program, settings):
            continue
        if (folder / program).is_file():
            yield f'{key}: "{program}" cannot be run; chmod +x, write "./{Path(program)}", or name what runs it'
        elif " " in program:
            yield f'{key}: no program is called "{program}"; there is no shell, so give each argument its own string'
        else:
            yield f'{key}: the program "{program}" was not found; install it, or give its path from the suite\'s folder'


def _script_problems(command: list[str]) -> Iterator[str]:
    for program, flag, script in zip(command, command[1:], command[2:], strict=False):
        if INTERPRETER.fullmatch(Path(program).name) and re.fullmatch(r"-\w*[ce]", flag) and "{prompt}" in script:
            yield "command: {prompt} in a script would run as code; pass it as an argument after it, or read stdin"


def _url_problems(key: str, settings: AgentSettings) -> Iterator[str]:
    url = getattr(settings, key)
    if "{port}" in url.replace("${port}", "") and not (settings.deploy or settings.serve):
        yield f"{key} has {{port}}, but no deploy or serve command listens on it; write the port's number"
    elif not unset_variables(url) and not is_web_address(expand_variables(fill(url, {"port": "1"}))):
        yield f'{key} is "{url}"; write a whole address, such as "http://localhost:8000/chat"'


def _request_problems(settings: AgentSettings) -> Iterator[str]:
    from jmespath.exceptions import JMESPathError

    from evalkit.agents.http import compile_path

    if settings.request and not re.search("{prompt}|{messages}", f"{settings.request} {settings.http}"):
        yield 'request never sends the prompt; put "{prompt}" where the agent expects it'
    if settings.has_authorization and re.match(r"\w+://[^/]*@", settings.http or ""):
        yield "http has a user or a password and headers has Authorization; keep one way to sign in"
    for name, value in settings.headers.items():
        if not f"{name}{expand_variables(value)}".isprintable():
            yield f'headers: "{name}" holds a line break or other control character; remove it'
    for key in _given(settings, ("answer", "tool_calls")):
        try:
            compile_path(getattr(settings, key))
        except JMESPathError:
            yield f'{key} is "{getattr(settings, key)}"; write a JMESPath, such as "choices[0].message.content"'
