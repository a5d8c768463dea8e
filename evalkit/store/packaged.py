"""The notebooks and example data that ship with evalkit."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def packaged(relative: str) -> Path:
    """A wheel holds them inside the package, and a checkout beside it."""
    inside = _PACKAGE / relative
    return inside if inside.exists() else _PACKAGE.parent / relative
