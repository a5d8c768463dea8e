"""A judge behind Amazon Bedrock's Converse API."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

from evalkit.records.judge_settings import JudgeSettings
from evalkit.scoring.judges.aws import aws_client, aws_problems, call_aws
from evalkit.scoring.judges.prompt import REPLY_SCHEMA
from evalkit.scoring.judges.service import Complete, Completion, with_options


class Bedrock:
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self.url = f"https://bedrock-runtime.{settings.region or 'us-east-1'}.amazonaws.com"

    def problems(self) -> list[str]:
        return aws_problems(self._settings)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Complete]:
        with closing(aws_client("bedrock-runtime", self._settings)) as client:
            yield partial(self._converse, client)

    async def _converse(self, client: Any, instructions: str, transcript: str) -> Completion:
        reply = await call_aws(client.converse, **self._request(instructions, transcript))
        blocks = reply.get("output", {}).get("message", {}).get("content", [])
        usage = reply.get("usage", {})
        uncounted = usage.get("cacheReadInputTokens", 0) + usage.get("cacheWriteInputTokens", 0)
        return Completion(
            text="".join(block.get("text", "") for block in blocks),
            stop=reply.get("stopReason"),
            input_tokens=usage["inputTokens"] + uncounted if "inputTokens" in usage else None,
            cached_tokens=usage.get("cacheReadInputTokens"),
            output_tokens=usage.get("outputTokens"),
        )

    def _request(self, instructions: str, transcript: str) -> dict[str, Any]:
        sampling = {"maxTokens": self._settings.max_tokens, "temperature": self._settings.temperature}
        schema = {"name": "assessment", "schema": json.dumps(REPLY_SCHEMA)}
        request = {
            "modelId": self._settings.model,
            "system": [{"text": instructions}],
            "messages": [{"role": "user", "content": [{"text": transcript}]}],
            "inferenceConfig": {key: value for key, value in sampling.items() if value is not None},
            "outputConfig": {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}},
        }
        return with_options(request, self._settings.options)
