"""A real agent framework and the real OpenTelemetry SDK, around a scripted model."""

import json

import pytest

from evalkit.agents.event_loop import run_sync
from evalkit.integrations.traces import read_traces


@pytest.fixture(scope="module")
def finished_spans():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import Agent, InstrumentationSettings
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    replies = iter(
        [
            [ToolCallPart("stock", {"item": "pen"}), ToolCallPart("stock", {"item": "ink"})],
            [ToolCallPart("stock", {"item": "pad"})],
            [TextPart("All three are in stock.")],
        ]
    )

    def stock(item: str) -> str:
        return f"{item}: 4"

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    agent = Agent(
        FunctionModel(lambda *_: ModelResponse(parts=next(replies))),
        tools=[stock],
        capabilities=[Instrumentation(InstrumentationSettings(tracer_provider=provider))],
    )
    run_sync(agent.run("What is in stock?"))
    return exporter.get_finished_spans()


def as_console_prints(spans):
    return "\n".join(span.to_json() for span in spans)


def as_protobuf_json(spans):
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

    return json.dumps(MessageToDict(encode_spans(spans), preserving_proto_field_name=True))


@pytest.mark.parametrize("export", [as_console_prints, as_protobuf_json])
def test_exports_of_the_sdk_give_the_calls_in_their_steps(finished_spans, export, tmp_path):
    path = tmp_path / "spans.json"
    path.write_text(export(finished_spans), encoding="utf-8")
    [trace] = read_traces(path)
    assert (trace.prompt, trace.output) == ("What is in stock?", "All three are in stock.")
    calls = sorted((call.step, call.arguments["item"], call.result) for call in trace.tool_calls)
    assert calls == [(0, "ink", "ink: 4"), (0, "pen", "pen: 4"), (1, "pad", "pad: 4")]
    assert trace.span_count == len(finished_spans)
