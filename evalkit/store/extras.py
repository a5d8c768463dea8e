"""Libraries that only some suites need."""

from importlib.util import find_spec


def extra_problems(extra: str, module: str) -> list[str]:
    """What to tell a user who lacks `module`, which `extra` brings. Nothing if it is there."""
    if find_spec(module):
        return []
    return [
        f'{module} is not installed; add the {extra} extra: pip install ".[{extra}]" in a checkout of evalkit, '
        f'or pip install "agent-evalkit[{extra}] @ git+URL" with the URL of its repository'
    ]
