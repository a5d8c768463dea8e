"""What to tell the user when a run could not go on."""

from evalkit.agents.user_code import describe_exception
from evalkit.records.errors import EvalkitError, InputError, SpendCapReached
from evalkit.records.run import Finding

_RESUME = "Everything paid for is saved: run the same command with --resume to finish."


def findings_for(error: BaseException) -> list[Finding]:
    if isinstance(error, InputError):
        return [Finding(code="bad_input", level="error", message=problem) for problem in error.problems]
    if isinstance(error, SpendCapReached):
        return [Finding(code="spend_cap", level="error", message=str(error), remedy=_RESUME)]
    if isinstance(error, EvalkitError):
        return [Finding(code="could_not_run", level="error", message=str(error))]
    if isinstance(error, KeyboardInterrupt):
        return [Finding(code="interrupted", level="error", message="The run was interrupted.", remedy=_RESUME)]
    if isinstance(error, OSError):
        remedy = "Fix that, then add --resume to keep any calls that are already paid for."
        return [
            Finding(
                code="system_error",
                level="error",
                message=f"A file could not be read or written: {error}.",
                remedy=remedy,
            )
        ]
    remedy = "This is a fault in evalkit, not in the agent; please report it."
    return [
        Finding(
            code="evalkit_crashed",
            level="error",
            message=f"evalkit crashed: {describe_exception(error)}",
            remedy=remedy,
        )
    ]
