"""boto3 clients that never retry by themselves, and what their errors mean. boto3 loads on first use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from evalkit.agents.event_loop import in_thread
from evalkit.agents.outages import http_fault
from evalkit.records.errors import NoKey, Unavailable
from evalkit.store.files import extra_problems

CONNECT_TIMEOUT_S = 5
MAX_CONNECTIONS = 256


class AwsError(Unavailable):
    """An error that an AWS service answered with. The call is tried again only if it can pass."""

    def __init__(self, message: str, code: str, status: int, headers: Mapping[str, str]) -> None:
        fault = http_fault(status, message, headers)
        if fault is None:
            super().__init__(message, retry=False)
        else:
            super().__init__(message, retry=fault.retry, throttled=fault.throttled, retry_after_s=fault.retry_after_s)
        self.code, self.status, self.headers = code, status, headers

    @property
    def is_not_found(self) -> bool:
        return self.code == "ResourceNotFoundException"


def aws_problems(region: str | None, table: str) -> list[str]:
    """What would stop any call. `table` is where the region is set."""
    if missing := extra_problems("aws", "boto3"):
        return missing
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        session = boto3.Session(region_name=region)
        if not session.region_name:
            return [f"there is no AWS region; set region in {table}, or AWS_DEFAULT_REGION"]
        if not session.get_credentials():
            return [NoKey(f"there are no AWS credentials for {table}; sign in, or set AWS_PROFILE")]
    except BotoCoreError as error:
        return [f"{table} cannot use AWS: {error}; check the AWS profile"]
    return []


def aws_client(
    service: str, region: str | None, *, url: str | None = None, timeout_s: float = 60, **config: Any
) -> Any:
    """botocore's own retries would run an agent again, or pay a judge again, without anyone counting it."""
    import boto3
    from botocore.config import Config

    defaults = {"retries": {"total_max_attempts": 1}, "max_pool_connections": MAX_CONNECTIONS}
    settings = Config(connect_timeout=CONNECT_TIMEOUT_S, read_timeout=timeout_s, **(defaults | config))
    with aws_errors():
        return boto3.Session(region_name=region).client(service, endpoint_url=url, config=settings)


async def call_aws(method: Callable[..., dict[str, Any]], **request: Any) -> dict[str, Any]:
    with aws_errors():
        return await in_thread(lambda: method(**request))


@contextmanager
def aws_errors() -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        reply, code = error.response["ResponseMetadata"], error.response["Error"].get("Code", "")
        message = f"{error.operation_name} failed with {code}: {error.response['Error'].get('Message', '')}"
        raise AwsError(message.removesuffix(": "), code, reply["HTTPStatusCode"], reply["HTTPHeaders"]) from None
    except exceptions.BotoCoreError as error:
        transient = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
        raise Unavailable(f"AWS could not be called: {error}", retry=isinstance(error, transient)) from None
