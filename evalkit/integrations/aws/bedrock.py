"""A judge behind Amazon Bedrock's Converse API."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

from evalkit.integrations.aws.client import AwsError, aws_client, aws_problems, call_aws
from evalkit.records.settings import JudgeSettings
from evalkit.scoring.judges.prompt import REPLY_SCHEMA
from evalkit.scoring.judges.service import Complete, Completion, http_error, with_options
from evalkit.store.files import extra_problems


class Bedrock:
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self.url = f"https://bedrock-runtime.{settings.region or 'us-east-1'}.amazonaws.com"

    def problems(self) -> list[str]:
        if os.environ.get("AWS_BEARER_TOKEN_BEDROCK"):
            return extra_problems("aws", "boto3")
        return aws_problems(self._settings.region, "[judge]")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Complete]:
        settings = self._settings
        client = aws_client("bedrock-runtime", settings.region, url=settings.base_url, timeout_s=settings.timeout_s)
        with closing(client):
            yield partial(self._converse, client)

    async def _converse(self, client: Any, instructions: str, transcript: str) -> Completion:
        try:
            reply = await call_aws(client.converse, **self._request(instructions, transcript))
        except AwsError as error:
            raise http_error(error.status, str(error), error.headers) from None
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
