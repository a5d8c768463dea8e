"""The model client for Amazon Bedrock's Converse API."""

import json
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

from evalkit.agents.values import Json
from evalkit.integrations.aws.client import AwsError, aws_client, aws_problems, call_aws
from evalkit.records.settings import JudgeSettings
from evalkit.records.trace import Message
from evalkit.scoring.judges.model_clients import SCHEMA_NAME, Completion, ModelClient, Send
from evalkit.store.files import extra_problems

_SCHEMA_REFUSED = re.compile(r"output_?config|textFormat|structured output", re.I)


class BedrockClient(ModelClient):
    """The client for Converse. Many models refuse a reply schema there, and are then asked without one."""

    def __init__(self, settings: JudgeSettings, role: str = "judge") -> None:
        super().__init__(settings, role)
        self.url = f"https://bedrock-runtime.{settings.region or 'us-east-1'}.amazonaws.com"
        self._takes_a_schema = True

    def problems(self) -> list[str]:
        if os.environ.get("AWS_BEARER_TOKEN_BEDROCK"):
            return extra_problems("aws", "boto3") + super().problems()
        return aws_problems(self.settings.region, f"[{self.role}]") + super().problems()

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Send]:
        settings = self.settings
        client = aws_client("bedrock-runtime", settings.region, url=settings.base_url, timeout_s=settings.timeout_s)
        with closing(client):
            yield partial(self._converse, client)

    async def _converse(self, client: Any, system: str, messages: Sequence[Message], schema: Json | None) -> Completion:
        schema = schema if self._takes_a_schema else None
        try:
            reply = await call_aws(client.converse, **self._with_options(self._request(system, messages, schema)))
        except AwsError as error:
            if schema and error.status == 400 and _SCHEMA_REFUSED.search(str(error)):
                self._takes_a_schema = False
                return await self._converse(client, system, messages, None)
            raise self._http_error(error.status, str(error), error.headers) from None
        blocks = reply.get("output", {}).get("message", {}).get("content", [])
        text = "".join(block.get("text", "") for block in blocks)
        return self._completion(text, reply.get("stopReason"), reply.get("usage"))

    def _request(self, system: str, messages: Sequence[Message], schema: Json | None) -> Json:
        sampling = {"maxTokens": self.settings.max_tokens, "temperature": self.settings.temperature}
        structure = {"jsonSchema": {"name": SCHEMA_NAME, "schema": json.dumps(schema)}}
        return {
            "modelId": self.model,
            "system": [{"text": system}],
            "messages": [{"role": message.role, "content": [{"text": message.content}]} for message in messages],
            "inferenceConfig": {key: value for key, value in sampling.items() if value is not None},
            "outputConfig": schema and {"textFormat": {"type": "json_schema", "structure": structure}},
        }
