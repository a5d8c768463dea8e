"""Made-up spans, and the envelopes that exporters put around them."""

import base64
import json

MILLISECOND = 10**6
START = 1_800_000_000 * 10**9


def span(number, parent, start_ms, end_ms, attributes, *, trace=1, name="span", **more):
    return {
        "trace_id": f"{trace:032x}",
        "span_id": f"{number:016x}",
        "parent_span_id": f"{parent:016x}" if parent else None,
        "name": name,
        "start_time": START + start_ms * MILLISECOND,
        "end_time": START + end_ms * MILLISECOND,
        "attributes": attributes,
        **more,
    }


def agent(**more):
    return {"gen_ai.operation.name": "invoke_agent", **more}


def model(prompt=None, reply=None, calls=(), tokens=None):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "small"}
    parts = [{"type": "text", "content": reply}] if reply else []
    parts += [{"type": "tool_call", "id": id_, "name": name, "arguments": {"order": 7}} for id_, name in calls]
    if prompt:
        attributes["gen_ai.input.messages"] = json.dumps(
            [{"role": "user", "parts": [{"type": "text", "content": prompt}]}]
        )
    if parts:
        attributes["gen_ai.output.messages"] = json.dumps([{"role": "assistant", "parts": parts}])
    if tokens:
        attributes["gen_ai.usage.input_tokens"], attributes["gen_ai.usage.output_tokens"] = tokens
    return attributes


def tool(name, call_id=None, arguments=None, result=None):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": None if arguments is None else json.dumps(arguments),
        "gen_ai.tool.call.result": result,
    }
    return {key: value for key, value in attributes.items() if value is not None}


def refund_run(trace=1, **agent_attributes):
    """Two calls in one step, then an answer: 30 tokens in, 12 out, 0.9 s."""
    asks = model("Refund order 7", calls=[("a", "lookup"), ("b", "policy")], tokens=(10, 5))
    return [
        span(1, None, 0, 900, agent(**agent_attributes), trace=trace),
        span(2, 1, 10, 300, asks, trace=trace),
        span(3, 1, 310, 320, tool("lookup", "a", {"order": 7}, "paid"), trace=trace),
        span(4, 1, 330, 340, tool("policy", "b", {"order": 7}, "30 days"), trace=trace),
        span(5, 1, 400, 890, model("Refund order 7", "Refunded.", tokens=(20, 7)), trace=trace),
    ]


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": key_values(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [any_value(item) for item in value]}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def key_values(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items()]


def in_base64(hex_id):
    return base64.b64encode(bytes.fromhex(hex_id)).decode()


def otlp(spans, write_id=str, resource=None):
    written = [
        {
            "traceId": write_id(each["trace_id"]),
            "spanId": write_id(each["span_id"]),
            "parentSpanId": write_id(each["parent_span_id"] or ""),
            "name": each["name"],
            "startTimeUnixNano": str(each["start_time"]),
            "endTimeUnixNano": str(each["end_time"]),
            "attributes": key_values(each["attributes"]),
        }
        for each in spans
    ]
    return {
        "resourceSpans": [{"resource": {"attributes": key_values(resource or {})}, "scopeSpans": [{"spans": written}]}]
    }


def otlp_logs(number, *events):
    records = [
        {
            "traceId": f"{1:032x}",
            "spanId": f"{number:016x}",
            "timeUnixNano": str(START),
            "eventName": name,
            "body": any_value(body),
        }
        for name, body in events
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def tempo(spans):
    return {"batches": otlp(spans, in_base64)["resourceSpans"]}


def jaeger(spans):
    written = [
        {
            "traceID": each["trace_id"].lstrip("0"),
            "spanID": each["span_id"],
            "operationName": each["name"],
            "references": [{"refType": "CHILD_OF", "spanID": each["parent_span_id"]}] * bool(each["parent_span_id"]),
            "startTime": each["start_time"] // 1000,
            "duration": (each["end_time"] - each["start_time"]) // 1000,
            "tags": [{"key": key, "value": value} for key, value in each["attributes"].items()],
            "processID": "p1",
        }
        for each in spans
    ]
    return {"data": [{"spans": written, "processes": {"p1": {"tags": []}}}]}


def insights_rows(spans):
    """CloudWatch Logs Insights results: each document is JSON text in a row of fields."""
    documents = otlp(spans)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    plain = [document | {"attributes": each["attributes"]} for document, each in zip(documents, spans, strict=True)]
    return {"results": [[{"field": "@message", "value": json.dumps(document)}] for document in plain]}
