"""What the judges that run on AWS share: a client, and what its errors mean."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from evalkit.calls import in_thread
from evalkit.records.errors import Unavailable
from evalkit.records.judge_settings import JudgeSettings
from evalkit.scoring.judges.service import CONNECT_TIMEOUT_S, http_error, quoted

MAX_CONNECTIONS = 256


def aws_problems(settings: JudgeSettings) -> list[str]:
    if not find_spec("boto3"):
        return [f'provider = "{settings.provider}" needs boto3; install it with "pip install boto3"']
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        session = boto3.Session(region_name=settings.region)
        if not session.region_name:
            return ["the judge has no AWS region; set region in [judge], or AWS_DEFAULT_REGION"]
        if not os.environ.get("AWS_BEARER_TOKEN_BEDROCK") and not session.get_credentials():
            return ["the judge has no AWS credentials: sign in, or run the code checks alone with --no-judges"]
    except BotoCoreError as error:
        return [f"the judge cannot use AWS: {error}; check the AWS profile"]
    return []


def aws_client(service: str, settings: JudgeSettings) -> Any:
    """It never retries: that is left to the caller, which counts each call."""
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"total_max_attempts": 1},
        connect_timeout=CONNECT_TIMEOUT_S,
        read_timeout=settings.timeout_s,
        max_pool_connections=MAX_CONNECTIONS,
    )
    return boto3.Session(region_name=settings.region).client(service, endpoint_url=settings.base_url, config=config)


async def call_aws(method: Callable[..., dict[str, Any]], **request: Any) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError

    try:
        return await in_thread(lambda: method(**request))
    except ClientError as error:
        response = error.response["ResponseMetadata"]
        raise http_error(response["HTTPStatusCode"], str(error), response["HTTPHeaders"]) from None
    except BotoCoreError as error:
        raise Unavailable(quoted(str(error)), retry=isinstance(error, ConnectionError | HTTPClientError)) from None
