"""Loading and calling a user's agent, check, judge or fixture.

This runs inside a worker, which should start quickly, so it imports little. The work is written as *tasks*: generators
that yield each call to the user's code. Whoever drives a task makes that call, awaits it if need be, and sends back the
result. So one task serves sync and async functions, in a worker and in the process of a Python caller.
"""

import importlib
import inspect
import sys
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeVar

from evalkit.agents.plain import plain
from evalkit.records.errors import InputError, Unavailable

T = TypeVar("T")
Task = Generator[Callable[[], Any], Any, T]
Role = Literal["agent", "check", "judge", "fixture", "user"]

# The attribute of an exception in which an adapter leaves what the agent did before it raised.
REPLY_SO_FAR = "evalkit_reply_so_far"

# What each kind of function is always called with, and the one more argument that it may ask for.
_PARAMETERS: dict[Role, tuple[tuple[str, ...], str | None]] = {
    "agent": (("prompt",), "session"),
    "check": (("trace",), "case"),
    "judge": (("name", "case", "trace"), "repeat"),
    "fixture": (("case",), None),
    "user": (("case", "messages"), None),
}
_PACKAGE = str(Path(__file__).parents[1])
LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})

# The name under which each of the project's files was first imported.
NAMES_BY_FILE: dict[str, str] = {}


class Adapter(NamedTuple):
    """How a framework's objects are read. Each function gives back unchanged whatever it does not know."""

    function: Callable[[Any], Callable[..., Any]]
    reply: Callable[[Any], object]


class UserFunction(NamedTuple):
    """A function of the user's.

    Attributes:
        target: "file.py:name" or "package.module:name", or else the function that a Python caller handed over.
        role: What it is for, which says how it is called.
        folder: The suite's folder, to which a file is relative.
        place: Where the suite names it, for messages.
        adapter: Turns a framework's agent object into a function, and its result into a reply.
    """

    target: str | Callable[..., Any]
    role: Role
    folder: Path = Path()
    place: str = ""
    adapter: Adapter | None = None

    @property
    def name(self) -> str:
        if isinstance(self.target, str):
            return self.target
        function = self.target if hasattr(self.target, "__name__") else getattr(self.target, "func", self.target)
        return str(getattr(function, "__name__", type(function).__name__))

    def load(self) -> Callable[..., Any]:
        loaded = _load(self.target, self.folder) if isinstance(self.target, str) else self.target
        return self.adapter.function(loaded) if self.adapter else loaded

    def takes_extra(self) -> bool:
        return extra_parameter(self.load(), self.role) is not None


class Outcome(NamedTuple):
    """How one call to a user's function ended.

    Attributes:
        value: What it returned, as JSON values. If it raised, what an adapter saw of it until then.
        seconds: How long it took.
        error: What it raised, in one line.
        traceback: The same in full.
        is_assertion: Whether it raised `AssertionError`.
        outage: The fault of the infrastructure behind `error`, if there was one.
    """

    value: Any = None
    seconds: float | None = None
    error: str | None = None
    traceback: str | None = None
    is_assertion: bool = False
    outage: Unavailable | None = None


def call(function: UserFunction, arguments: Sequence[object], extra: object = None) -> Task[Outcome]:
    """Call the function. It also gets `extra` if it asks for the optional argument of its role."""
    loaded = function.load()
    bound = partial(loaded, *arguments)
    if (keyword := extra_parameter(loaded, function.role)) is not None:
        bound = partial(bound, **{keyword: extra}) if keyword else partial(bound, extra)
    return attempt(one_call(bound), function.role)


def attempt(steps: Task[object], role: Role) -> Task[Outcome]:
    """Take the steps, and describe whatever the user's code raises in them."""
    started = time.perf_counter()
    try:
        value = yield from steps
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        from evalkit.agents.outages import infrastructure_fault

        return Outcome(
            value=vars(error).get(REPLY_SO_FAR),
            seconds=time.perf_counter() - started,
            error=describe_exception(error),
            traceback=_traceback(error),
            is_assertion=isinstance(error, AssertionError),
            outage=infrastructure_fault(error, of_any_service=role != "agent"),
        )
    return Outcome(seconds=time.perf_counter() - started, value=plain(value))


def load_problems(functions: Sequence[UserFunction], preparations: Sequence[Callable[[], object]] = ()) -> list[str]:
    """Load each function and say what would keep it from being called. Then make any further preparations."""
    problems = []
    for function in functions:
        try:
            loaded = function.load()
        except InputError as error:
            problems.append(f"{function.place}{error}")
            continue
        try:
            extra_parameter(loaded, function.role)
        except InputError as error:
            named = f'"{function.target}" ' if isinstance(function.target, str) else ""
            problems.append(f"{function.place}{named}{error}")
    for prepare in () if problems else preparations:
        prepare()
    return problems


async def drive(task: Task[T]) -> T:
    """Run a task beside others: its sync calls on threads, and its async ones on this event loop."""
    import asyncio

    from evalkit.agents.event_loop import in_thread

    step, result = task.send, None
    try:
        while True:
            function = step(result)
            try:
                result = function() if inspect.iscoroutinefunction(function) else await in_thread(function)
                step, result = task.send, await result if inspect.isawaitable(result) else result
            except BaseException as error:
                # A CancelledError that nobody asked for is the user's own, and must not end the run.
                if (running := asyncio.current_task()) and running.cancelling():
                    raise asyncio.CancelledError from error
                step, result = task.throw, error
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        task.close()


def describe_exception(error: BaseException) -> str:
    """One line: the exception, and the last place in the user's own code that it passed through."""
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<"))]
    last = [frame for frame in outside if is_project_file(frame.filename)] or outside or frames
    place = f" ({Path(last[-1].filename).name}:{last[-1].lineno})" if last else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def is_project_file(path: str) -> bool:
    """Whether the file is the user's own, and not a part of Python, of an installed package or of evalkit."""
    is_library = any(folder in path for folder in LIBRARY_FOLDERS)
    return not (is_library or path.startswith((_PACKAGE, str(Path(inspect.__file__).parent))))


def one_call(function: Callable[[], object]) -> Task[object]:
    return (yield function)


def _traceback(error: BaseException) -> str:
    """Without the frames in which evalkit made the call."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def extra_parameter(function: object, role: Role) -> str | None:
    """The keyword by which the function requires its role's optional argument: "" for by position, None for not."""
    names, extra = _PARAMETERS[role]
    if not callable(function):
        raise InputError(f"is a {type(function).__name__}; name a function of ({', '.join(names)})")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-ins have none.
        return None
    with suppress(TypeError):
        signature.bind(*names)
        return None
    with suppress(TypeError):
        if extra:
            signature.bind(*names, **{extra: extra})
            return extra
    with suppress(TypeError):
        if role == "check":
            signature.bind(*names, extra)
            return ""
    other = f", or ({', '.join([*names, extra])})" if extra else ""
    raise InputError(f"takes {signature}, but is called with ({', '.join(names)}){other}; wrap it in such a function")


@cache
def _load(reference: str, folder: Path) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f'"{reference}" does not name a function; write it as "file.py:function"')
    if source.endswith(".py") and not (folder / source).is_file():
        raise InputError(f'"{reference}": there is no file {folder / source}; paths are relative to evalkit.toml')
    try:
        module = _import(source, folder.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(f'"{reference}" cannot be imported: {describe_exception(error)}; fix that first') from None
    try:
        function: Callable[..., Any] = attrgetter(name)(module)
    except AttributeError:
        from evalkit.store.parsing import did_you_mean

        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f'"{reference}": {source} has no "{name}"; {did_you_mean(name, functions)}') from None
    return function


def _import(source: str, folder: Path) -> ModuleType:
    path = (folder / source).resolve()
    root = _import_root(path, folder)
    first = list(dict.fromkeys(map(str, [path.parent, folder, root])))
    # A package in the working directory or at the top of the repository needs no installing.
    tops = [top for top in (folder, *folder.parents) if (top / ".git").exists()] or [folder.parent]
    last = map(str, [Path.cwd(), *tops])
    sys.path[:] = dict.fromkeys([*first, *sys.path, *last])
    if not source.endswith(".py"):
        return importlib.import_module(source)
    return module_of(str(path)) or _run_file(path, root)


def _import_root(path: Path, folder: Path) -> Path:
    """The folder that holds the file's outermost package. One beside or below the suite needs no `__init__.py`."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root.parent if root == path.parent and not folder.is_relative_to(root) else root


def _run_file(path: Path, root: Path) -> ModuleType:
    """Under the name that a neighbour would import it by, unless another module has that name."""
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        name = f"suite_{name}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    module.__package__ = ".".join(path.parent.relative_to(root).parts)
    NAMES_BY_FILE[str(path)] = name
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def module_of(path: str) -> ModuleType | None:
    """The module that this file already is, under whatever name."""
    return sys.modules.get(NAMES_BY_FILE.get(path, ""))
