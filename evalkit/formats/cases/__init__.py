"""Other tools' case files, read as cases. Nothing in them is ever run."""

from evalkit.formats.cases.draft import Converted, Note
from evalkit.formats.cases.reading import convert_cases

__all__ = ["Converted", "Note", "convert_cases"]
