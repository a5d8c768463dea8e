"""The code that one of a user's functions reaches, found without running it.

Comparing this and not whole files lets a change add a check to a file, or edit an agent that lives in the same one.
"""

import ast
import os
import re
import symtable
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from evalkit.records.errors import InputError
from evalkit.store.files import reading

Dotted = tuple[str, ...]

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_READS_FILES = re.compile(r"\b(open|read_text|read_bytes|__file__)\b")
_FILE_NAME = re.compile(r"['\"]([\w./-]{1,200}\.\w+)['\"]")


def reached_code(reference: str, folder: Path) -> dict[str, list[str]]:
    """For each file that "file.py:function" draws on, the part of it that can affect the function."""
    source, _, function = reference.rpartition(":")
    start = folder / source if source.endswith(".py") else _find_module(tuple(source.split(".")), [folder])[0]
    if start is None or not start.is_file():
        return {}
    modules: dict[Path, _Module] = {}
    waiting, seen = [(start, tuple(function.split(".")))], set()
    while waiting:
        path, name = waiting.pop()
        if (path, name) not in seen:
            seen.add((path, name))
            module = modules.setdefault(path, _Module(path, [start.parent, folder]))
            waiting += module.reach(name)
    parts = {path: lines for module in modules.values() for path, lines in module.reached_parts()}
    return {Path(os.path.relpath(path, folder)).as_posix(): lines for path, lines in parts.items()}


def file_lines(path: Path) -> list[str]:
    """A file's content for comparing, whatever its line endings. A missing file is an empty one."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    except OSError:
        return []


class _Module:
    def __init__(self, path: Path, roots: list[Path]) -> None:
        self.path = path
        self.roots = roots
        self.reached: set[ast.stmt] = set()
        self.reached_imports: set[str] = set()

    @cached_property
    def tree(self) -> ast.Module:
        with reading(self.path):
            try:
                return _without_notes(ast.parse(self.path.read_bytes()))
            except (SyntaxError, ValueError) as error:
                raise InputError(f"{self.path}: not valid Python: {error}; fix that first") from None

    @cached_property
    def statements(self) -> dict[ast.stmt, set[str]]:
        """The top-level statements, each with the names that it defines or alters."""
        own = {node.name for node in self.tree.body if isinstance(node, _DEFINITIONS)}
        return {node: _names_set_by(node, own) for node in self.tree.body if _can_matter(node)}

    @cached_property
    def imports(self) -> list[tuple[str, int, Dotted]]:
        """Each imported name, in any scope, with the dots before its source and the source."""
        found = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    source = tuple(alias.name.split("."))
                    found.append((alias.asname or source[0], 0, source if alias.asname else source[:1]))
            elif isinstance(node, ast.ImportFrom):
                package = tuple(node.module.split(".")) if node.module else ()
                found += [(alias.asname or alias.name, node.level, (*package, alias.name)) for alias in node.names]
        return found

    def reach(self, name: Dotted) -> Iterator[tuple[Path, Dotted]]:
        """Note what defines the name, and yield the names which that needs in turn. No name means the whole module."""
        for node, names in self.statements.items():
            if node not in self.reached and (not name or names & {name[0], "*"}):
                self.reached.add(node)
                yield from ((self.path, used) for used in _names_used_by(node))
        for bound, level, source in self.imports if name else ():
            if bound in (name[0], "*"):
                target = (*source[:-1], *name) if bound == "*" else (*source, *name[1:])
                self.reached_imports.add(f"import {'.' * level}{'.'.join(source)} as {bound}")
                path, rest = _find_module(target, list(self.path.parents[level - 1 : level]) if level else self.roots)
                if path:
                    yield path, rest

    def reached_parts(self) -> Iterator[tuple[Path, list[str]]]:
        """The reached code without layout, comments, docstrings and hints, and the data files that it reads by name."""
        code = [ast.unparse(node) for node in self.statements if node in self.reached]
        yield self.path, [*sorted(self.reached_imports), *code]
        names = [name for text in code if _READS_FILES.search(text) for name in _FILE_NAME.findall(text)]
        paths = [root / name for name in names for root in (self.path.parent, *self.roots)]
        yield from ((path, file_lines(path)) for path in paths if path.is_file())


def _find_module(name: Dotted, roots: list[Path]) -> tuple[Path | None, Dotted]:
    """The user's file that a dotted name leads into, and the rest of the name."""
    for length in range(len(name), 0, -1):
        for stem in (root.joinpath(*name[:length]) for root in roots):
            for path in (stem / "__init__.py", stem.with_suffix(".py")):
                if path.is_file():
                    return path, name[length:]
    return None, ()


def _can_matter(node: ast.stmt) -> bool:
    is_main_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    return not is_main_guard and not isinstance(node, ast.Import | ast.ImportFrom)


def _names_set_by(statement: ast.stmt, own_definitions: set[str]) -> set[str]:
    """`*` stands for any name: the module's own decorator may file a function where any other can find it."""
    if isinstance(statement, _DEFINITIONS):
        decorators = {_root(decorator) for decorator in statement.decorator_list}
        return {"*"} if decorators & own_definitions else {statement.name}
    scope = symtable.symtable(ast.unparse(statement), "<suite>", "exec")
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned()}
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr):
            names.add(_root(node.value))
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            names.add(_root(node))
    return names


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _names_used_by(statement: ast.stmt) -> Iterator[Dotted]:
    """Dotted names that start outside the statement, or at an import inside it. Local variables are left out."""
    outer = set(_outer_names(symtable.symtable(ast.unparse(statement), "<suite>", "exec")))
    inner_links = {node.value for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    for node in ast.walk(statement):
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner_links:
            name = tuple(ast.unparse(node).split("."))
            if name[0] in outer and all(part.isidentifier() for part in name):
                yield name


def _outer_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() or symbol.is_imported())
    for child in scope.get_children():
        yield from _outer_names(child)


def _without_notes(module: ast.Module) -> ast.Module:
    for node in ast.walk(module):
        # A decorator may act on a function's hints, as a class may on its fields'.
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.decorator_list:
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return module
