"""A user's Python project: how its owners install it, on which Python, and what its build finds."""

import configparser
import re
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from evalkit.records.errors import InputError
from evalkit.store.files import EditedFile, read_text, write_atomic
from evalkit.store.git import git_answer, top_level

# Those that evalkit runs on, the best tried first.
PYTHONS = ("3.12", "3.13", "3.11", "3.14", "3.15")

_REQUIREMENTS = (
    "requirements.txt",
    "requirements.lock",
    "requirements/prod.txt",
    "requirements/production.txt",
    "requirements/base.txt",
)
_OTHER_LOCKS = ("Pipfile.lock", "pdm.lock", "pixi.lock", "pylock.toml", "conda-lock.yml", "environment.yml")
_VERSION = re.compile(r"\b[23]\.\d+(?:\.\d+)?")
_NAMES_ITS_PACKAGES = re.compile(r"\b(packages|py_modules|package_dir|ext_modules)\b")


@dataclass(frozen=True)
class Project:
    """A folder that may hold a Python project, inside a repository. Both paths are absolute."""

    folder: Path
    repository: Path

    def setting(self, *keys: str) -> Any:
        """The value under these keys in pyproject.toml, or None."""
        value: Any = self._pyproject
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @cached_property
    def _tool(self) -> Literal["uv", "poetry", "pip"]:
        """A lock file says most, then a requirements file, and then whose settings there are."""
        if self._has("poetry.lock") and not self._has("uv.lock"):
            return "poetry"
        if self._workspace._has("uv.lock"):
            return "uv"
        if self._requirements:
            return "pip"
        if self.setting("tool", "poetry") is not None:
            return "poetry"
        return "uv" if self._workspace.setting("tool", "uv") is not None else "pip"

    def install_commands(self) -> list[str]:
        """The shell commands, if any, that install it into the active environment when run in its folder."""
        if self._tool == "uv":
            locked = " --locked" * self._workspace._has("uv.lock")
            members = " --all-packages" * (self.setting("tool", "uv", "workspace") is not None)
            return [f"uv sync --inexact{locked}{members}"]
        if self._tool == "poetry":
            return ["poetry install --no-interaction" + " --no-root" * (not self._has_poetry_package)]
        commands = [f"python -m pip install --requirement {shlex.quote(name)}" for name in self._requirements[:1]]
        if self.setting("project", "dependencies") and not self._is_package:
            commands.append("uv pip install --requirement pyproject.toml")
        return commands + ["python -m pip install --editable ."] * self._is_package

    def unread_lock_files(self) -> list[str]:
        return [name for name in _OTHER_LOCKS if self._has(name) and self._tool == "pip" and not self._requirements]

    def python_version_file(self) -> Path | None:
        """The nearest .python-version, if a checkout will have it and it names a plain version that evalkit runs on."""
        path = self._pin_file
        if path and read_text(path).strip() == self.python_version() and not _is_ignored(path):
            return path
        return None

    def python_version(self) -> str | None:
        """The version that it pins, or else one that it allows. None if evalkit runs on none of those."""
        if self._pin_file and (pinned := _VERSION.search(read_text(self._pin_file))):
            return pinned[0] if _is_supported(pinned[0]) else None
        wanted = [
            str(project.setting(*keys) or "")
            for project in (self, self._workspace)
            for keys in (("project", "requires-python"), ("tool", "poetry", "dependencies", "python"))
        ]
        # A version without its last part gets the newest release of that line.
        for name in (*PYTHONS, *_VERSION.findall(" ".join(wanted))):
            full = f"{name}.99" if name.count(".") == 1 else name
            if _is_supported(name) and all(_allows(each, full) for each in wanted):
                return name
        return None

    def discovered(self) -> tuple[list[str], list[str]] | None:
        """The top-level packages, or else the modules, that setuptools finds by itself. None if it does not look."""
        backend = self.setting("build-system", "build-backend") or "setuptools"
        if not backend.startswith("setuptools") or self.setting("tool", "poetry") is not None:
            return None
        if self.setting("tool", "uv", "package") is False or (self.folder / "src").is_dir():
            return None
        said = [key.replace("-", "_") for key in self.setting("tool", "setuptools") or ()]
        said += [read_text(self.folder / "setup.py")] if self._has("setup.py") else []
        if _NAMES_ITS_PACKAGES.search(" ".join([*said, *self._setup_options])):
            return None
        from setuptools.discovery import FlatLayoutModuleFinder, FlatLayoutPackageFinder

        tops = {name.partition(".")[0] for name in FlatLayoutPackageFinder.find(str(self.folder))}
        packages = [top for top in sorted(tops) if not _is_ignored(self.folder / top) and _has_files(self.folder / top)]
        return packages, [] if packages else sorted(FlatLayoutModuleFinder.find(str(self.folder)))

    def name_contents(self, packages: list[str], modules: list[str]) -> Path:
        """Add to the build's settings what it consists of, so that it no longer looks. Returns the file changed."""
        include = [pattern for name in packages for pattern in (name, f"{name}.*")]
        if self.setting("project") is not None:
            file = EditedFile(self.folder / "pyproject.toml")
            document = tomlkit.parse(file.text)
            table = document.setdefault("tool", tomlkit.table(is_super_table=True)).setdefault("setuptools", {})
            table.update({"packages": {"find": {"include": include}}} if packages else {"py-modules": modules})
            text = tomlkit.dumps(document)
        else:
            file = EditedFile(self.folder / "setup.cfg")
            option = "packages = find_namespace:" if packages else f"py_modules = {', '.join(modules)}"
            text, found = re.subn(r"(?m)^\[options\].*$", rf"\g<0>\n{option}", file.text)
            text += "" if found else f"\n[options]\n{option}\n"
            text += f"\n[options.packages.find]\ninclude = {', '.join(include)}\n" if packages else ""
        write_atomic(file.path, text)
        return file.path

    @cached_property
    def _pyproject(self) -> dict[str, Any]:
        path = self.folder / "pyproject.toml"
        try:
            return tomllib.loads(read_text(path)) if path.is_file() else {}
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: not valid TOML: {error}; fix that first") from None

    @cached_property
    def _workspace(self) -> "Project":
        """The uv workspace that it is a member of, or else itself."""
        for outer in _outwards(self.folder, self.repository):
            if self._has("pyproject.toml") and self.folder in outer._listed("members") - outer._listed("exclude"):
                return outer
        return self

    @property
    def _requirements(self) -> list[str]:
        return [name for name in _REQUIREMENTS if self._has(name)]

    @property
    def _pin_file(self) -> Path | None:
        paths = (outer.folder / ".python-version" for outer in _outwards(self.folder, self.repository))
        return next((path for path in paths if path.is_file()), None)

    @property
    def _setup_options(self) -> list[str]:
        parser = configparser.RawConfigParser(strict=False)
        with suppress(configparser.Error):
            parser.read(self.folder / "setup.cfg", encoding="utf-8")
            return parser.options("options")
        return []

    @property
    def _is_package(self) -> bool:
        if self.setting("tool", "poetry") is not None:
            return self._has_poetry_package
        has_sources = self.setting("project") is not None and (self.folder / "src").is_dir()
        return self.setting("build-system") is not None or self._has("setup.py") or has_sources

    @property
    def _has_poetry_package(self) -> bool:
        if self.setting("tool", "poetry", "package-mode") is False:
            return False
        name = self.setting("project", "name") or self.setting("tool", "poetry", "name") or ""
        module = re.sub(r"[-_.]+", "_", name).lower()
        places = [self.folder / root / f"{module}{suffix}" for root in (".", "src") for suffix in ("", ".py")]
        return bool(self.setting("tool", "poetry", "packages")) or any(place.exists() for place in places)

    def _listed(self, key: str) -> set[Path]:
        patterns = self.setting("tool", "uv", "workspace", key) or ()
        return {path for pattern in patterns if Path(pattern).parts for path in self.folder.glob(pattern)}

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()


def nearest_project(folder: Path, repository: Path) -> Project | None:
    """The first folder with something to install, from `folder` up to the repository's root."""
    return next((project for project in _outwards(folder, repository) if project.install_commands()), None)


@contextmanager
def keeping_the_build(folder: Path) -> Iterator[list[Path]]:
    """Keep files written to `folder` out of the project around it. The list gains the file changed to that end.

    In a flat layout, setuptools takes any new folder for a second package and refuses to build. Nothing inside the
    folder can tell it otherwise.
    """
    outer = _outwards(folder, top_level(folder) or Path(folder.anchor))
    project = next((each for each in outer if each.setting("project") is not None or each._is_package), None)
    before = project.discovered() if project else None
    changed: list[Path] = []
    yield changed
    # With several of either it did not build before, and what it should hold is not ours to guess.
    if project and before and max(map(len, before)) <= 1 and project.discovered() != before:
        changed.append(project.name_contents(*before))


def _outwards(folder: Path, repository: Path) -> Iterator[Project]:
    return (Project(path, repository) for path in (folder, *folder.parents) if path.is_relative_to(repository))


def _is_ignored(path: Path) -> bool:
    return bool(git_answer("check-ignore", path.name, cwd=path.parent))


def _has_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))


def _is_supported(version: str) -> bool:
    return version in SpecifierSet(">=3.11")


def _allows(wanted: str, version: str) -> bool:
    """`wanted` is a standard specifier, or Poetry's, with its carets, tildes, bare versions and alternatives."""
    wanted = re.sub(r"\^\s*([\d.]+)", r">=\1", wanted)
    wanted = re.sub(r"~\s*(\d+\.\d+)(\.\d+)?", lambda match: f"~={match[1]}{match[2] or '.0'}", wanted)
    for alternative in re.split(r"\|+", wanted):
        clauses = re.findall(r"([<>=!~]*)\s*(\d[\w.*]*)", alternative)
        with suppress(InvalidSpecifier):
            if version in SpecifierSet(",".join(f"{sign or '=='}{number}" for sign, number in clauses)):
                return True
    return False
