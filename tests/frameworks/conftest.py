import asyncio
import importlib
from types import SimpleNamespace
from uuid import uuid4

import pytest

from evalkit.agents.replies import trace_from_value
from evalkit.integrations.frameworks import as_function, as_reply
from evalkit.integrations.traces import trace_from_documents
from tests.conftest import missing
from tests.fakes.chat_model import chat_model

PACKAGES = {
    "langgraph": "langgraph",
    "openai_agents": "agents",
    "pydantic_ai": "pydantic_ai",
    "strands": "strands",
    "adk": "google.adk",
}
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Model:
    """It gives the replies in `script` in order, unless a test sets `reply`."""

    def __init__(self):
        self.script, self.requests = [], []

    def reply(self, messages):
        self.requests.append(messages)
        return self.script.pop(0)


@pytest.fixture(scope="session")
def server():
    served = SimpleNamespace(model=None)
    with chat_model(lambda messages: served.model.reply(messages)) as url, pytest.MonkeyPatch.context() as patch:
        keys = {"GOOGLE_API_KEY": "none", "GOOGLE_GENAI_USE_VERTEXAI": "0"}
        for name, value in (NO_TELEMETRY | keys | {"MODEL_URL": url}).items():
            patch.setenv(name, value)
        yield served


@pytest.fixture
def model(server):
    server.model = Model()
    return server.model


@pytest.fixture(params=PACKAGES)
def framework(request, model):
    try:
        importlib.import_module(PACKAGES[request.param])
    except ModuleNotFoundError:
        missing(f"{request.param} is not installed; run make test-frameworks")
    return request.param


@pytest.fixture
def bots(framework):
    """They are built anew, since a test that calls an agent directly leaves its messages in it."""
    return importlib.reload(importlib.import_module(f"tests.frameworks.bots.with_{framework}"))


@pytest.fixture(scope="session")
def wait():
    """Awaits on one lasting loop, as a worker does."""
    loop = asyncio.new_event_loop()
    yield loop.run_until_complete
    loop.close()


@pytest.fixture
def draw(wait):
    """`draw(agent)` begins a draw, and gives a function from a prompt to the trace of that turn."""

    def begin(agent, **fields):
        session = new_session(**fields)
        return lambda prompt: read(wait(as_function(agent)(prompt, session)))

    return begin


def new_session(**fields):
    return SimpleNamespace(**{"id": uuid4().hex, "context": {}, "fixture": None, "messages": [], "memory": {}} | fields)


def read(value):
    return trace_from_value(as_reply(value), trace_from_documents)


def only(*frameworks):
    return pytest.mark.parametrize("framework", frameworks, indirect=True)
