"""A simulated AWS on loopback: AgentCore's control and data planes, CloudWatch Logs Insights, and GitHub's pulls.

It follows the service models and the documented faults. It has never been compared with the live services.
"""

import json
import os
import re
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import parse_qsl, unquote, urlsplit

from botocore.loaders import create_loader

from tests.fakes.loopback import serving

SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
ARN = "arn:aws:bedrock-agentcore:eu-west-1:123456789012:runtime/"
PAGE_SIZE = 3
ROUTES = [
    ("POST", "/runtimes/", "ListAgentRuntimes"),
    ("GET", "/runtimes/([^/]+)/", "GetAgentRuntime"),
    ("DELETE", "/runtimes/([^/]+)/", "DeleteAgentRuntime"),
    ("GET", "/runtimes/([^/]+)/runtime-endpoints/([^/]+)/", "GetAgentRuntimeEndpoint"),
    ("GET", "/tags/([^/]+)", "ListTagsForResource"),
    ("POST", "/runtimes/([^/]+)/invocations", "InvokeAgentRuntime"),
    ("POST", "/runtimes/([^/]+)/stopruntimesession", "StopRuntimeSession"),
    ("GET", "/evaluators/([^/]+)", "GetEvaluator"),
    ("POST", "/evaluations/evaluate/([^/]+)", "Evaluate"),
    ("GET", "/repos/acme/shop/pulls", "ListPulls"),
]

shared_loader = cache(create_loader)  # Reading the service models again for each client is most of a test's time.


def error(status, code, message=""):
    return status, {"__type": code, "message": message}, {"x-amzn-ErrorType": code}


def ok(body):
    return 200, body, {}


@dataclass
class Runtime:
    """Each look takes the next of `statuses` and of `live_versions`; the last one stays."""

    name: str
    statuses: list = field(default_factory=lambda: ["READY"])
    live_versions: list = field(default_factory=lambda: ["2"])
    tags: dict = field(default_factory=dict)
    token: str | None = None

    @property
    def id(self):
        return f"{self.name}-Ab3dE6gH9j"

    def row(self):
        names = {"agentRuntimeName": self.name, "agentRuntimeId": self.id, "agentRuntimeArn": ARN + self.id}
        return names | {"agentRuntimeVersion": "2", "status": self.statuses[0]}


def take(values):
    return values.pop(0) if len(values) > 1 else values[0]


def session_documents(session_id, prompt, answer, calls):
    """What ADOT writes for a Strands agent, as (name, document): spans without content, and log records with it."""
    trace_id, start = uuid.uuid4().hex, time.time_ns()

    def record(number, **fields):
        attributes = {"session.id": session_id, **fields.pop("attributes", {})}
        ids = {"traceId": trace_id, "spanId": f"{number:016x}"}
        return {"scope": {"name": "strands.telemetry.tracer"}, **ids, "attributes": attributes, **fields}

    def span(number, parent, name, attributes):
        end = 1000 - number if number <= 2 else number * 10 + 5
        times = {"startTimeUnixNano": start + number * 10, "endTimeUnixNano": start + end}
        return record(number, parentSpanId=f"{parent:016x}", name=name, attributes=attributes, **times)

    def log(number, said, answered):
        body = {"input": {"messages": [said]}, "output": {"messages": [{"role": "assistant", "content": answered}]}}
        return record(number, timeUnixNano=start + number * 10, body=body)

    usage = {"gen_ai.usage.input_tokens": 30, "gen_ai.usage.output_tokens": 12}
    asked = {"role": "user", "content": {"content": json.dumps([{"text": prompt}])}}
    yield "server", span(1, 999, "POST /invocations", {})
    yield "agent", span(2, 1, "invoke_agent Support", {"gen_ai.operation.name": "invoke_agent", **usage})
    yield "agent log", log(2, asked, {"message": answer, "finish_reason": "end_turn"})
    yield "model", span(3, 2, "chat", {"gen_ai.operation.name": "chat", **usage})
    for number, (name, arguments) in enumerate(calls, 4):
        tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": f"t{number}"}
        given = {"role": "tool", "content": {"content": json.dumps(arguments), "role": "tool", "id": f"t{number}"}}
        yield "tool", span(number, 2, f"execute_tool {name}", tool)
        yield "tool log", log(number, given, {"message": '[{"text": "done"}]', "id": f"t{number}"})


def crash_documents(session_id, failing_span, reason):
    """The spans of an entrypoint that raised. AgentCore's app catches the exception, so the request's span has none."""
    for name, document in session_documents(session_id, "", "", [("lookup_order", {})] * (failing_span == "tool")):
        if name == "server":
            yield name, document | {"status": {"code": "ERROR"}}
        elif failing_span and "log" not in name:
            failed = name in ("agent", failing_span)
            yield name, document | ({"status": {"code": "ERROR", "message": reason}} if failed else {})


class FakeAws:
    """`faults[operation]` is a list of replies to give first. `late[name]` is how many reads miss such documents."""

    def __init__(self):
        self.runtimes = [Runtime("support")]
        self.agent = lambda prompt: (f"Done: {prompt}", [("lookup_order", {"order_id": prompt})])
        self.reply = lambda answer: ok({"result": answer})
        self.judge = lambda evaluator, span: {"value": 1.0, "label": "Yes", "explanation": "fine"}
        self.crash = None  # the span that fails, if any, and its error
        self.evaluators = {}
        self.open_pulls = []
        self.faults = defaultdict(list)
        self.late = {}
        self.unified = False
        self.requests = defaultdict(list)
        self._documents = []
        self._reads = Counter()
        self._queries = {}
        self._lock = threading.Lock()

    def respond(self, request):
        url = urlsplit(request.path)
        request.query = dict(parse_qsl(url.query))
        operation, names = request.headers.get("X-Amz-Target", "").rpartition(".")[2], []
        for method, pattern, routed in ROUTES:
            if request.command == method and (match := re.fullmatch(pattern, url.path)):
                operation, names = routed, map(unquote, match.groups())
        with self._lock:
            self.requests[operation].append(request)
            if self.faults[operation]:
                return self.faults[operation].pop(0)
        try:
            return getattr(self, operation)(request, *names)
        except StopIteration:
            return error(404, "ResourceNotFoundException", "not found")

    def _runtime(self, reference):
        return next(runtime for runtime in self.runtimes if reference in (runtime.id, ARN + runtime.id))

    def ListPulls(self, request):
        return ok([{"number": number} for number in self.open_pulls])

    def ListAgentRuntimes(self, request):
        first = int(request.query.get("nextToken", 0))
        more = {"nextToken": str(first + PAGE_SIZE)} if first + PAGE_SIZE < len(self.runtimes) else {}
        return ok({"agentRuntimes": [runtime.row() for runtime in self.runtimes[first : first + PAGE_SIZE]], **more})

    def GetAgentRuntime(self, request, runtime_id):
        runtime = self._runtime(runtime_id)
        oauth = {"authorizerConfiguration": {"customJWTAuthorizer": {"discoveryUrl": "x"}}} if runtime.token else {}
        return ok(runtime.row() | oauth | {"status": take(runtime.statuses), "failureReason": "image not found"})

    def GetAgentRuntimeEndpoint(self, request, runtime_id, name):
        return ok({"name": name, "status": "READY", "liveVersion": take(self._runtime(runtime_id).live_versions)})

    def ListTagsForResource(self, request, arn):
        return ok({"tags": self._runtime(arn).tags})

    def DeleteAgentRuntime(self, request, runtime_id):
        self._runtime(runtime_id).statuses = ["DELETING"]
        return 202, {"status": "DELETING"}, {}

    def StopRuntimeSession(self, request, arn):
        return ok({})

    def InvokeAgentRuntime(self, request, arn):
        runtime, session_id = self._runtime(arn), request.headers[SESSION_HEADER]
        expected = f"Bearer {runtime.token}" if runtime.token else "AWS4-HMAC-SHA256 .*"
        if not re.fullmatch(expected, ",".join(request.headers.get_all("Authorization", []))):
            return error(403, "AccessDeniedException", "Authorization method mismatch")
        if not re.fullmatch(r"[a-zA-Z0-9][\w-]{32,99}", session_id):
            return error(400, "ValidationException", "runtimeSessionId")
        if runtime.statuses != ["READY"]:
            return error(424, "RuntimeClientError", "Runtime is not ready")
        if self.crash:
            self._documents += crash_documents(session_id, *self.crash)
            return error(424, "RuntimeClientError", "Received error (500) from runtime. Check your logs.")
        prompt = request.json["prompt"]
        answer, calls = self.agent(prompt)
        self._documents += session_documents(session_id, prompt, answer, calls)
        return self.reply(answer)

    def StartQuery(self, request):
        query = request.json
        is_shared = query["logGroupName"] == "aws/spans"
        own_groups = [f"/aws/bedrock-agentcore/runtimes/{runtime.id}-DEFAULT" for runtime in self.runtimes]
        if self.unified if is_shared else query["logGroupName"] not in own_groups:
            return error(400, "ResourceNotFoundException", "Log group does not exist")
        if not query["startTime"] <= time.time() <= query["endTime"] < 10**10:
            return error(400, "InvalidParameterException", "the window is in epoch seconds")
        sessions = json.loads(re.search(r"attributes\.session\.id in (\[.*?\])", query["queryString"])[1])
        self._reads.update((is_shared, session) for session in sessions)
        rows = [
            [{"field": "@message", "value": json.dumps(document)}, {"field": "@ptr", "value": "x"}]
            for name, document in list(self._documents)
            if (self.unified or is_shared != ("body" in document))
            and self._reads[is_shared, document["attributes"]["session.id"]] > self.late.get(name, 0)
        ]
        query_id = str(uuid.uuid4())
        self._queries[query_id] = (["Running", "Complete"], rows)
        return ok({"queryId": query_id})

    def GetQueryResults(self, request):
        """Rows of sessions that this query did not name come back too, as they do from other fakes of Insights."""
        statuses, rows = self._queries[request.json["queryId"]]
        if take(statuses) == "Running":
            return ok({"status": "Running", "results": rows[:1]})
        first, size = int(request.json.get("nextToken", 0)), max(PAGE_SIZE, len(rows) // 2)
        more = {"nextToken": str(first + size)} if first + size < len(rows) else {}
        return ok({"status": "Complete", "results": rows[first : first + size], **more})

    def GetEvaluator(self, request, evaluator):
        if evaluator.startswith("ThirdParty."):
            return ok({"evaluatorId": evaluator, "level": "TRACE"})
        scale = next(scale for name, scale in self.evaluators.items() if name == evaluator)
        return ok(
            {"evaluatorId": evaluator, "level": "TRACE", "evaluatorConfig": {"llmAsAJudge": {"ratingScale": scale}}}
        )

    def Evaluate(self, request, evaluator):
        spans, target = request.json["evaluationInput"]["sessionSpans"], request.json.get("evaluationTarget", {})
        is_session_level = "Goal" in evaluator or "Trajectory" in evaluator
        problems = {
            "spans of several sessions": len({span["attributes"]["session.id"] for span in spans}) != 1,
            "timestamps must be integers": any(type(span["startTimeUnixNano"]) is not int for span in spans),
            "no spans with supported scope": not spans[0]["scope"]["name"].startswith("opentelemetry.instrumentation."),
            "more than 10 targets": any(len(ids) > 10 for ids in target.values()),
            "a session takes no target": is_session_level and bool(target),
        }
        if problem := next((problem for problem, holds in problems.items() if holds), None):
            return error(400, "ValidationException", problem)
        operation = "execute_tool" if "Tool" in evaluator else "invoke_agent"
        results = []
        for span in spans:
            is_targeted = span["spanId"] in target.get("spanIds", [span["spanId"]])
            if is_targeted and span["attributes"]["gen_ai.operation.name"] == operation:
                results += self._result(evaluator, span)
        return ok({"evaluationResults": results[-10:]})

    def _result(self, evaluator, span):
        place = {"sessionId": span["attributes"]["session.id"], "traceId": span["traceId"], "spanId": span["spanId"]}
        usual = {"context": {"spanContext": place}, "tokenUsage": {"inputTokens": 100, "outputTokens": 20}}
        verdict = self.judge(evaluator, span["attributes"])
        return [] if verdict is None else [{"evaluatorId": evaluator, **usual, **verdict}]


@contextmanager
def fake_aws(monkeypatch):
    """Points boto3 and the GitHub client at the fake, in this process and in those it starts."""
    fake = FakeAws()
    monkeypatch.setattr("botocore.session.create_loader", shared_loader)
    with serving(fake.respond) as url:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GITHUB_"))]:
            monkeypatch.delenv(name)
        environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "GITHUB_API_URL": url,
            "GITHUB_REPOSITORY": "acme/shop",
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield fake
