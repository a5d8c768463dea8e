"""The errors that end a run with a message and no traceback."""


class EvalkitError(Exception):
    """evalkit could not run. This says nothing about the agent."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return str(self).splitlines()


class InputError(EvalkitError):
    """Every problem found in the user's input, each naming its place and the way out."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class NoKey(str):
    """The problem that a model has no key, which does not stop a run that turns out to make no call to it."""


class Unavailable(EvalkitError):
    """Something an agent or judge depends on failed. Raise it so that the failure is not scored.

    Args:
        message: What failed.
        retry: False for a fault that another try cannot cure, such as a wrong key.
        throttled: Whether the service asked for fewer calls, so that fewer are made at once.
        retry_after_s: How long the service asked to be left alone, if it said.
    """

    def __init__(
        self, message: str = "", *, retry: bool = True, throttled: bool = False, retry_after_s: float | None = None
    ) -> None:
        super().__init__(message)
        self.retry = retry
        self.throttled = throttled
        self.retry_after_s = retry_after_s


class SpendCapReached(EvalkitError):
    """The run has spent what it was allowed to."""
