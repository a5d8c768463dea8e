"""The code that one of a user's functions reaches, found without running it.

This is the one answer to "did this code change?". Comparing it, and not whole files, lets a change add a check to a
file, or edit an agent that lives in the same one. What a function opens as it runs is added from its workers' `Reads`.
"""

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evalkit.agents import syntax
from evalkit.agents.fingerprint import listed_files, printable
from evalkit.agents.syntax import Definition, Dotted, Function
from evalkit.agents.worker_main import Origin, Reads
from evalkit.records.errors import InputError
from evalkit.store.git import top_level

_READS_FILES = re.compile(r"\b(open|read_\w+|__file__|Path|os\.path|listdir|glob|connect)\b")
_FILE_NAME = re.compile(r"['\"]([\w./-]*\w)/?['\"]")
_REMEMBERS = re.compile(r"cache|\bglobal ", re.IGNORECASE)
_SETS_ENVIRONMENT = re.compile(r"environ(\[.*] ?\S?=(?!=)|\.(update|setdefault|pop))|putenv")


class _Import(NamedTuple):
    """One imported name, with the dots before its source."""

    name: str
    level: int
    source: Dotted
    line: int


class _Statement:
    """A top-level statement of a module."""

    def __init__(self, module: "_Module", node: ast.stmt) -> None:
        self.module, self.node = module, node
        self.is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        self.lines = range(first, (node.end_lineno or first) + 1)

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @cached_property
    def uses(self) -> set[Dotted]:
        return syntax.names_used_by(self.node)

    @cached_property
    def variables(self) -> set["Variable"]:
        return {variable for name in self.uses for variable in self.module.resolve(name)}

    def mutations(self, mutators: syntax.Mutators) -> Iterator["Variable"]:
        """The module-level variables that it changes."""
        outer = {name[0] for name in self.uses}
        for name in syntax.mutations(self.node, mutators):
            if name[0] in outer:
                yield from (each for variable in self.module.resolve(name) for each in variable.handed_out())


class Variable(NamedTuple):
    """A name at the top of one of the project's modules."""

    module: "_Module"
    name: str

    @property
    def statements(self) -> list[_Statement]:
        return self.module.setters.get(self.name, [])

    @property
    def kinds(self) -> set[syntax.Kind]:
        return {syntax.kind_of(each.node) for each in self.statements if not isinstance(each.node, ast.Expr)}

    def handed_out(self) -> list["Variable"]:
        """Itself. A function stands for the variables that it returns, unless it keeps its own result."""
        functions = [each.node for each in self.statements if isinstance(each.node, Function)]
        if not functions or any(function.decorator_list for function in functions):
            return [self]
        results = [node.value for each in functions for node in ast.walk(each) if isinstance(node, ast.Return)]
        return [
            each for result in results if isinstance(result, ast.Name) for each in self.module.resolve((result.id,))
        ]


class _Module:
    """One of the project's Python files, as its top-level statements."""

    def __init__(self, code: "Code", path: Path) -> None:
        self.code, self.path, self.real_path, self.problem = code, path, os.path.realpath(path), ""
        self.source = ""
        try:
            self.source = (content := path.read_bytes()).decode(errors="replace")
            self.tree = syntax.without_notes(ast.parse(content))
        except (OSError, SyntaxError, ValueError) as error:
            self.tree, self.problem = ast.Module([], []), f"{path}: not valid Python: {error}; fix that first"
        self.statements = [
            _Statement(self, n) for n in self.tree.body if not isinstance(n, ast.Import | ast.ImportFrom)
        ]
        self.imports = list(_imports_in(self.tree))

    @cached_property
    def setters(self) -> dict[str, list[_Statement]]:
        found = defaultdict(list)
        for statement in self.statements:
            for name in () if statement.is_main else syntax.names_set_by(statement.node):
                found[name].append(statement)
        return found

    def sources(self, name: Dotted) -> Iterator[tuple[_Import, list[tuple["_Module", Dotted]]]]:
        """The imports that may give the name, and where in the project each leads. No name stands for all."""
        for each in self.imports:
            if not name or each.name in (name[0], "*"):
                target = (*each.source[:-1], *name) if each.name == "*" else (*each.source, *name[1:])
                yield each, self.code.find(target, self.path, each.level)

    def resolve(self, name: Dotted, depth: int = 8) -> list[Variable]:
        """The variables that a dotted name stands for, wherever they were imported from."""
        if not (name and depth):
            return []
        places = [place for _, found in self.sources(name) for place in found]
        imported = [variable for module, rest in places for variable in module.resolve(rest, depth - 1)]
        return imported or ([Variable(self, name[0])] if name[0] in self.setters else [])

    @cached_property
    def effects(self) -> dict[Variable, list[_Statement]]:
        """The statements that fill a variable as the module loads, through a decorator or a call."""
        found = defaultdict(list)
        for statement in self.statements:
            node = statement.node
            calls = [each.value for each in ast.walk(node) if isinstance(each, ast.Expr) and not statement.is_main]
            for callee in node.decorator_list if isinstance(node, Definition) else calls:
                for variable in self.resolve(syntax.dotted(callee)):
                    functions = [each for each in variable.statements if isinstance(each.node, Function)]
                    for changed in [v for each in functions for v in each.mutations({})] if functions else [variable]:
                        found[changed].append(statement)
        return found

    @cached_property
    def hooks(self) -> dict[_Statement, set[syntax.Dotted]]:
        """The statements that hand its objects to other code as it loads, such as a spy or a log handler."""
        given = {each: syntax.handed_over(each.node) for each in self.statements if not each.is_main}
        return {each: own for each, names in given.items() if (own := {n for n in names if n[0] in self.setters})}

    @cached_property
    def plug_ins(self) -> list["_Module"]:
        """The modules that it imports and never names, so only for what loading them does."""
        used = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        unused = [each for each in self.imports if each.name not in used]
        places = [place for each in unused for place in self.code.find(each.source, self.path, each.level)]
        return [module for module, rest in places if not rest]


@dataclass
class Reach:
    """The statements and imports that can affect a function."""

    code: "Code"
    modules: set[_Module] = field(default_factory=set)
    statements: set[_Statement] = field(default_factory=set)
    imports: set[tuple[_Module, _Import]] = field(default_factory=set)
    variables: set[Variable] = field(default_factory=set)
    entries: list[tuple[_Module, Dotted]] = field(default_factory=list)

    @cached_property
    def parts(self) -> dict[str, list[str]]:
        """By file, the reached code without layout, comments, docstrings and hints."""
        parts = defaultdict(list)
        for module, each in sorted(self.imports, key=lambda pair: pair[1][:3]):
            parts[module.path].append(f"import {'.' * each.level}{'.'.join(each.source)} as {each.name}")
        for statement in sorted(self.statements, key=lambda each: each.lines.start):
            parts[statement.module.path].append(statement.text)
        return {self.name_of(path): lines for path, lines in parts.items()}

    @cached_property
    def named_files(self) -> set[Path]:
        """The data that it reads by name, perhaps in a way that no worker can see."""
        return {path for path in self.named_paths() if path.suffix and path.is_file()}

    @cached_property
    def reads_files(self) -> bool:
        return any(_READS_FILES.search(each.text) for each in self.statements)

    @cached_property
    def remembers(self) -> bool:
        """Whether it may use a file that was read only for an earlier call."""
        return any(_REMEMBERS.search(each.text) for each in self.statements)

    def name_of(self, path: Path) -> str:
        """A file's path from the suite's folder, which is the same in every copy of the repository."""
        return printable(os.path.relpath(path, self.code.folder))

    def named_paths(self) -> Iterator[Path]:
        """What the literal names in code that reads files may stand for."""
        for statement in self.statements:
            if _READS_FILES.search(statement.text) and "sys.path" not in statement.text:
                roots = (statement.module.path.parent, self.code.folder, self.code.top)
                yield from (root / name for name in _FILE_NAME.findall(statement.text) for root in roots)

    def files_read(self, reads: Reads, during: Collection[tuple[Origin, str]] | None = None) -> set[Path]:
        """The files and folders that workers saw this code open, less the modules that it is known to reach.

        Args:
            reads: All that the workers saw.
            during: What they saw during one call, to leave the other calls out.
        """
        lines = {(each.module.real_path, line) for each in self.statements for line in each.lines}
        lines |= {(module.real_path, each.line) for module, each in self.imports}
        kinds = (True, False) if during is None else (True,)
        waiting = [path for line in lines for is_loading in kinds for path in reads.get((*line, is_loading), ())]
        waiting += (path for origin, path in during or () if origin[:2] in lines)
        known = {path for module in self.modules for path in (module.path, Path(module.real_path))}
        known |= {folder / "__init__.py" for path in known for folder in path.parents}
        found: set[Path] = set()
        while waiting:
            if (path := Path(waiting.pop())) not in known and path not in found:
                found.add(path)
                if path.suffix == ".py":  # It was imported by a computed name, so all that it loads counts too.
                    waiting += [each for origin in list(reads) if origin[0] == str(path) for each in reads[origin]]
                    if path.is_relative_to(self.code.top):  # The agent may have loaded those first.
                        waiting += [str(module.path) for module in self.code.loaded(str(path))]
        return {path for path in found if path.suffix == ".py" or path.is_relative_to(self.code.top)}

    def state_of(self, agent: "Reach", others: Collection[_Statement] = (), *, may_call: bool = False) -> list[str]:
        """What this code could observe the agent by: all that both can get at, unless it is plainly constant.

        Args:
            agent: The agent's code. If it has no entries, it is taken to be the other modules that this code uses.
            others: Statements that belong to checks, and so are not the agent's.
            may_call: Whether to allow an object that this code only calls with arguments, as one does a client.
        """
        own = {module for module, _ in self.entries}
        modules = _with_imports(agent.modules) if agent.entries else self.modules - own
        theirs = {each for module in modules for each in module.statements}.difference(self.statements, others)
        theirs |= agent.statements if all(name for _, name in agent.entries) else set()
        hooks = [(module, name) for module in self.modules for names in module.hooks.values() for name in names]
        hooked = self.code.follow(hooks)
        shared = hooked.variables.union(*(each.variables for each in theirs), self.code.agent_objects)
        running = [each for each in theirs | hooked.statements if isinstance(each.node, Definition) or each.is_main]
        running += (each for each in theirs if each.module not in self.modules)
        mutators = self.code.mutators(frozenset(modules | self.modules))
        changed = {variable for each in running for variable in each.mutations(mutators)}
        text = "\n".join(each.text for each in self.statements)

        def is_state(variable: Variable) -> bool:
            name, module, kinds = re.escape(variable.name), variable.module, variable.kinds
            is_cache = re.search(rf"\b{name}(\[.*] = |\.(setdefault|append|add|update)\()", text)
            if variable not in shared and (module not in modules or is_cache):
                return False
            is_helper = not agent.entries and module.path.is_relative_to(self.code.folder)
            is_client = (may_call or is_helper) and not re.search(rf"\b{name}\b(?! = |[\w.]*\([^)])", text)
            if "object" in kinds and "empty" not in kinds:
                return not is_client and (variable in shared or module not in own)
            return "empty" in kinds or variable in changed

        state = [f"{each.name} of {self.name_of(each.module.path)}" for each in filter(is_state, self.variables)]
        if re.search(r"environ|getenv", text) and not may_call:
            functions = (each for each in theirs if isinstance(each.node, Definition))
            state += ["os.environ"] * any(_SETS_ENVIRONMENT.search(each.text) for each in functions)
        return sorted(state + ["sys.modules"] * ("sys.modules" in text))

    def is_self_contained(self, agents_modules: set[_Module]) -> bool:
        """Whether it plainly has no state in common with the agent, which spares reading the agent's code."""
        own = {module for module, _ in self.entries}
        if self.modules - own or own & agents_modules or any(module.hooks for module in own):
            return False
        may_set = any(_SETS_ENVIRONMENT.search(module.source) for module in agents_modules)
        return not (may_set or any("sys.modules" in each.text for each in self.statements))


class Code:
    """The Python code around a suite's folder, in one copy of the repository. Each file is read once.

    `agent` is the reference of a Python agent. That is the thing under test, so nothing else reaches into its code.
    """

    def __init__(self, folder: Path, agent: str | None = None) -> None:
        self.folder, self._agent = folder.resolve(), agent
        self.top = top_level(self.folder) or self.folder
        self._modules: dict[Path, _Module] = {}
        self._found: dict[object, list[tuple[_Module, Dotted]]] = {}
        self._reaches: dict[tuple[str, ...], Reach] = {}
        self._mutators: dict[frozenset[_Module], syntax.Mutators] = {}

    def reach(self, *references: str) -> Reach:
        """What these reach together. Each is "file.py:function", "module:function", or a whole file or module."""
        if references not in self._reaches:
            entries = [entry for reference in references for entry in self._entries(reference)]
            self._reaches[references] = self.follow(entries, into_agent=self._agent in references)
        return self._reaches[references]

    @cached_property
    def agent_objects(self) -> set[Variable]:
        """What the agent's reference names, and the objects to which that hands its prompt."""
        named = {each for module, name in self._entries(self._agent or "") for each in module.resolve(name)}
        places = [(each.module, each.node) for variable in named for each in variable.statements]
        inner = {each for module, node in places for name in syntax.delegates(node) for each in module.resolve(name)}
        objects = {each for each in inner if each.kinds == {"object"}}
        return named | {each for each in objects if not isinstance(each.statements[0].node, Definition)}

    def loaded(self, *references: str) -> set[_Module]:
        """The project's modules that importing these may load."""
        return _with_imports(module for reference in references for module, _ in self._entries(reference))

    def parts(self, reference: str) -> dict[str, list[str]]:
        """What must be equal for two versions of a function to be the same code."""
        reach = self.reach(reference)
        if problems := [module.problem for module, _ in reach.entries if module.problem]:
            raise InputError(*problems)
        return reach.parts

    def mutators(self, modules: frozenset[_Module]) -> syntax.Mutators:
        if modules not in self._mutators:
            self._mutators[modules] = syntax.mutators_in([node for module in modules for node in module.tree.body])
        return self._mutators[modules]

    def find(self, name: Dotted, importer: Path, level: int = 0) -> list[tuple[_Module, Dotted]]:
        """The project's modules that an imported name leads into, each with the rest of the name."""
        key = name, importer.parent, level
        if key not in self._found:
            if level:
                package = importer.parents[min(level, len(importer.parents)) - 1]
                found = self._under((package.name, *name), [package.parent])
            else:
                found = self._under(name, [importer.parent, self.folder, self.folder.parent, self.top])
            if not (found or level) and name and name[0] not in sys.stdlib_module_names:
                # An editable install, PYTHONPATH or the code itself may put any folder on the import path.
                found = [place for root in self._roots.get(name[0], ()) for place in self._under(name, [root])]
            self._found[key] = found
        return self._found[key]

    def _entries(self, reference: str) -> list[tuple[_Module, Dotted]]:
        source, _, function = reference.rpartition(":") if ":" in reference else (reference, "", "")
        name = tuple(filter(None, function.split(".")))
        with suppress(OSError):  # A command's word may be too long for a file's name.
            if source.endswith(".py"):
                return [(self._module(self.folder / source), name)] if (self.folder / source).is_file() else []
            if all(part.isidentifier() for part in source.split(".")):
                found = self.find(tuple(source.split(".")), self.folder / "evalkit.toml")
                return [(module, name) for module, rest in found if not rest]
        return []

    def follow(self, entries: list[tuple[_Module, Dotted]], *, into_agent: bool = False) -> Reach:
        reach, waiting, seen = Reach(self, entries=entries), list(entries), set()
        named = {variable for module, name in entries for variable in module.resolve(name)}
        tested = set() if into_agent else {each for agent in self.agent_objects - named for each in agent.statements}
        # A spy is a part of the check whose file installs it, unless the agent lives there too.
        own = {module for module, _ in entries} - {each.module for each in self.agent_objects}

        def add(statements: Iterable[_Statement]) -> None:
            for statement in set(statements) - reach.statements - tested:
                reach.statements.add(statement)
                waiting.extend((statement.module, used) for used in statement.uses)

        plug_ins = {module for entry, _ in reach.entries for module in entry.plug_ins}
        while waiting:
            module, name = place = waiting.pop()
            if place not in seen:
                seen.add(place)
                reach.modules.add(module)
                reach.variables.update(Variable(module, each) for each in name[:1] or module.setters)
                add(module.setters.get(name[0], ()) if name else module.statements)
                for each, found in module.sources(name):
                    reach.imports.add((module, each))
                    waiting += found
            for loaded in () if waiting else reach.modules | plug_ins:
                filled = (reach.variables & loaded.effects.keys()) - (set() if into_agent else self.agent_objects)
                add(each for variable in filled for each in loaded.effects[variable])
                for hook, names in loaded.hooks.items() if loaded in own else ():
                    given = {Variable(loaded, name[0]) for name in names}
                    given = given.union(*(each.variables for variable in given for each in variable.statements))
                    add([hook] if any(each.kinds & {"empty", "object"} for each in given & reach.variables) else [])
        return reach

    def _under(self, name: Dotted, roots: list[Path]) -> list[tuple[_Module, Dotted]]:
        for length in range(len(name), 0, -1):
            for stem in (root.joinpath(*name[:length]) for root in roots):
                for path in (stem / "__init__.py", stem.with_suffix(".py")):
                    if path.is_file():
                        return [(self._module(path), name[length:])]
        return []

    def _module(self, path: Path) -> _Module:
        # A file that a copy was lent keeps the name that it has in the copy.
        path = real if (real := path.resolve()).is_relative_to(self.top) else Path(os.path.normpath(path))
        if path not in self._modules:
            self._modules[path] = _Module(self, path)
        return self._modules[path]

    @cached_property
    def _roots(self) -> dict[str, list[Path]]:
        """For each name of a module or package, the folders from which it could be imported."""
        files = {path for path in listed_files(self.top) if path.suffix == ".py"}
        roots = defaultdict(list)
        for path in sorted(files | {folder for file in files for folder in file.parents}):
            if path.parent.is_relative_to(self.top) and path.parent / "__init__.py" not in files:
                roots[path.name.removesuffix(".py")].append(path.parent)
        return roots


def _with_imports(modules: Iterable[_Module]) -> set[_Module]:
    found, waiting = set[_Module](), set(modules)
    while waiting := waiting - found:
        found.add(module := waiting.pop())
        waiting.update(other for _, places in module.sources(()) for other, _ in places)
    return found


def _imports_in(tree: ast.Module) -> Iterator[_Import]:
    """Those of every scope."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                source = tuple(alias.name.split("."))
                yield _Import(alias.asname or source[0], 0, source if alias.asname else source[:1], node.lineno)
        elif isinstance(node, ast.ImportFrom):
            package = tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                yield _Import(alias.asname or alias.name, node.level, (*package, alias.name), node.lineno)
