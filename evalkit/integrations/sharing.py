"""What a control may share with the change: anything that was made from the working tree before or during the run.

A control may lift a block only if each changed file is accounted for. It is if the control used its own copy of the
file, or if nothing that both sides use can have been made from it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import psutil

from evalkit.agents import redirect
from evalkit.agents.fingerprint import file_lines, modified_at
from evalkit.agents.tree import SCRATCH_PREFIX
from evalkit.records.settings import Tree

_TEST = re.compile(r"(^|/)(tests?|__tests__|testdata)/|(^|/)(test_[^/]*|conftest\.py)$|[._](test|spec)\.\w+$")
_PROSE = re.compile(
    r"\.(md|mdx|rst|txt|adoc|j2|jinja2?|prompt|png|jpe?g|gif|svg|ico|webp)$"
    r"|(^|/)([A-Z_-]+|\.(gitignore|gitattributes|editorconfig|pre-commit-config\.yaml))$"
)
_SOURCE = re.compile(r"\.(pyi?|ipynb|[cm]?[jt]sx?|go|rs|java|kt|cs|rb|php|swift|c|cc|cpp|h|hpp|css|vue)$")
_SETUP = re.compile(
    r"\.(sh|bash|zsh|fish|ps1|bat|cmd|mk|ini|cfg|conf|properties|sql|tf|tfvars)$|\.env(rc|[.-][^/]*)?$"
    r"|(^|/)((GNU)?[Mm]akefile|[Jj]ustfile|Taskfile[^/]*|Procfile|CMakeLists\.txt|env\.(example|sample|template))$"
    r"|(^|/)(migrations?|migrate|alembic|seeds?)/|(^|/)(migrate|seed|install|bootstrap|provision|ingest)([_-]\w+)?\.(py|[cm]?[jt]s|rb)$"
)
_ASSIGNMENT = re.compile(r"""\b(\w+)["']?\s*[?:]?[=:]\s*["']?([^"'#\r\n]*[^"'#\s,])""")
_TELLING_LINE, _MOST_LINES, _MOST_BYTES = 24, 200, 2**26
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")
_CACHE = re.compile(r"/\.cache/|(cache|index)[^/]*(/[^/]*)?$", re.IGNORECASE)
_TOOL_CACHES = (
    *("huggingface", "torch", "chroma", "ms-playwright", "puppeteer"),
    *("pip", "uv", "pypoetry", "go-build", "node", "deno", "yarn", "pnpm"),
)


def own_folders(tree: Tree) -> dict[str, str]:
    """The variables that give a copy its own temporary and cache folders. Tools' downloads are still shared."""
    temporary, cache = tree.root.with_name("tmp"), tree.root.with_name("cache")
    temporary.mkdir()
    cache.mkdir()
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for name in _TOOL_CACHES:
        with suppress(OSError):
            (cache / name).symlink_to((shared / name).resolve(strict=True))
    return dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)) | {"XDG_CACHE_HOME": str(cache)}


@dataclass
class Sharing:
    """The change's files, to be held against what the copy's Python processes use from now on.

    Attributes:
        changed: The working tree's files that differ from the copy's, less those that are known to be harmless.
        scripts: The text of the commands and scripts that run in the copy, whose reads cannot be watched.
        is_watched: Whether all that the agent reads can be seen, as it can in Python.
        started: When the run began.
    """

    tree: Tree
    changed: list[Path]
    scripts: str
    is_watched: bool
    started: float
    _log: Path = field(init=False)

    def __post_init__(self) -> None:
        self._log = self.tree.root.with_name(redirect.USES)
        self._log.touch()

    def doubt(self, is_resumed: bool) -> str | None:
        """Why the draws that were made may not be main's own, as a clause that can follow "because"."""
        return next(self._doubts(is_resumed), None)

    def _doubts(self, is_resumed: bool) -> Iterator[str]:
        uses = [line.partition(" ") for line in os.fsdecode(self._log.read_bytes()).split("\0")]
        read, written, ports = (
            {what for kind, _, what in uses if kind == each} for each in ("read", "write", "connect")
        )
        outside = sorted(path for path in map(Path, read) if self._is_outside(path))
        data = [path for path in outside if _is_data(path)]
        # Our own ports are the proxy and the receiver of spans.
        ports -= {str(each.laddr.port) for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}
        shared = next(iter([*map(str, data), *(f"the service on port {port}" for port in sorted(ports))]), None)
        if is_resumed or not self.is_watched:
            shared = shared or "something outside its copy"

        for path in self.changed:
            name = path.relative_to(self.tree.repository).as_posix()
            own = self.tree.root / name
            is_used = str(own) in read or re.search(rf"(?<![\w.-]){re.escape(path.name)}(?![\w.-])", self.scripts)
            is_setup = _SETUP.search(name) or (not path.suffix and _text(path).startswith("#!"))
            is_plain = not is_setup and (_PROSE.search(name) or _SOURCE.search(name))
            if copy := next((each for each in outside if self._is_copy(each, path)), None):
                yield f"{name} changed, and main read {copy}, which may be a copy of it"
            elif not is_plain and (variable := _inherited_variable(path, own)):
                yield f"{name} changed, and main ran with the change's value of {variable}"
            elif str(own) not in read and (made := _made_from(path, own, data)):
                yield f"{name} changed, and main read {made}, which has some of its new text"
            elif is_plain or _TEST.search(name):
                continue
            elif is_setup and not is_used:
                yield f"{name} changed, and main ran in whatever the change's version of it set up"
            elif shared and not is_used:
                yield f"{name} changed, and main did not read it but may have used {shared}, made from it"
        for path in data:
            if _CACHE.search(path.as_posix()) and str(path) not in written and modified_at(path) >= self.started:
                yield f"main read {path}, which the change's agent may have written"

    def _is_outside(self, path: Path) -> bool:
        """Other copies of the repository, such as that of the checks, are main's too."""
        is_in_a_copy = any(part.startswith(SCRATCH_PREFIX) for part in path.parts)
        return not is_in_a_copy and modified_at(path) > 0 and path.is_file()

    def _is_copy(self, path: Path, changed: Path) -> bool:
        """Whether a file outside the repository has a changed file's name, and its text or its place in a package."""
        if path.name != changed.name or path.is_relative_to(self.tree.repository):
            return False
        is_placed_alike = path.parent.name == changed.parent.name and not _is_installed(path)
        return is_placed_alike or _text(path) == _text(changed) != ""


def _is_installed(path: Path) -> bool:
    return any(re.fullmatch(r"(site|dist)-packages|python3[\d.]*", part) for part in path.parts)


def _is_data(path: Path) -> bool:
    return not (path.suffix in (".py", ".pyc", ".so") or _is_installed(path) or path.as_posix().startswith(_SYSTEM))


def _text(path: Path) -> str:
    return "\n".join(file_lines(path))


def _made_from(changed: Path, own: Path, data: list[Path]) -> Path | None:
    """A file that holds text which only the change's file has, as an index of documents or a generated prompt does."""
    if not data:
        return None
    new, old = _text(changed), _text(own)
    pieces = {piece.strip() for piece in re.split(r"""["'\n\\]""", new)}
    telling = (piece for piece in sorted(pieces) if len(piece) >= _TELLING_LINE and " " in piece and piece not in old)
    wanted = [os.fsencode(piece) for piece in islice(telling, _MOST_LINES)]
    for path in data if wanted else ():
        with suppress(OSError), path.open("rb") as file:
            content = file.read(_MOST_BYTES)
            if any(piece in content for piece in wanted):
                return path
    return None


def _inherited_variable(changed: Path, own: Path) -> str | None:
    """A variable that has the value which the change's file gives it and main's does not, as after `source`."""
    new = set(_ASSIGNMENT.findall(_text(changed))) - set(_ASSIGNMENT.findall(_text(own)))
    return next((name for name, value in sorted(new) if os.environ.get(name) == value), None)
