"""What a piece of Python code says, read from its syntax: the names it sets, uses and changes, and its outline."""

import ast
import inspect
import re
import symtable
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType
from typing import Literal

from evalkit.agents.user_code import UserFunction

Dotted = tuple[str, ...]
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
# For each function's name, the parameters whose objects it changes, by name and by position. `self` is "self".
Mutators = Mapping[str, set[str | int]]
# What a name holds: something that cannot change, a filled container, an empty one, or any other object.
Kind = Literal["constant", "table", "empty", "object"]

_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "put"}
    | {"put_nowait", "remove", "set", "setdefault", "subtract", "update", "write"}
)
_VIEWING_METHODS = frozenset({"get", "items", "setdefault", "values"})
_MAKES_CONSTANT = re.compile(
    r"str|int|float|bool|len|range|tuple|frozenset|compile|Path|Decimal|Fraction|date(time)?|timedelta|getenv|getLogger"
    r"|resolve|absolute|with_name|dirname|abspath|join|read(_text|_bytes)?|format|[lr]?strip|lower|upper|dedent|TypeVar"
)
_MAKES_TABLE = re.compile(r"list|dict|set|sorted|split(lines)?|(safe_)?loads?|get")
_STARTS_EMPTY = re.compile(
    r"\[]|\{}|[\w.]*(list|dict|set|deque|Counter|Queue|StringIO)\((list|set|int|maxlen=\w+)?\)|.*(:memory:|Mock\().*"
)


def kind_of(node: ast.AST | None) -> Kind:
    """What a top-level statement or an expression makes. Whatever is not plainly something else is an object."""
    parts: list[ast.AST | None]
    kinds: set[Kind] = set()
    match node:
        case None | ast.Constant() | ast.JoinedStr() | ast.Lambda() | ast.Name() | ast.Compare():
            return "constant"
        case ast.expr() if _STARTS_EMPTY.fullmatch(ast.unparse(node)):
            return "empty"
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            parts = [*node.args.defaults, *node.args.kw_defaults]
            kinds = {"object"} if node.decorator_list else set()
        case ast.ClassDef():  # The annotated names of a model or a dataclass are its instances' fields.
            shared = ast.Assign if node.bases or node.decorator_list else ast.Assign | ast.AnnAssign
            parts = [each for each in node.body if isinstance(each, shared)]
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return (
                "constant" if _MAKES_CONSTANT.fullmatch(name) else "table" if _MAKES_TABLE.fullmatch(name) else "object"
            )
        case ast.Call() | ast.Assign([ast.Attribute(), *_]):
            return "object"
        case ast.Assign() | ast.AnnAssign():
            parts = [node.value]
        case _:
            parts = list(ast.iter_child_nodes(node))
            is_table = isinstance(node, ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp)
            kinds = {"table"} if is_table else set()
    kinds.update(map(kind_of, parts))
    order: tuple[Kind, ...] = ("empty", "object", "table")
    return next((kind for kind in order if kind in kinds), "constant")


def handed_over(statement: ast.stmt) -> set[Dotted]:
    """The names that a top-level statement passes to a call made for its effect, or sets as another's attribute."""
    given: list[ast.AST] = []
    for node in () if isinstance(statement, Definition) else ast.walk(statement):
        match node:
            case ast.Expr(ast.Call(_, arguments, keywords)):
                given += [*arguments, *keywords]
            case ast.Assign(targets, value) if any(isinstance(each, ast.Attribute) for each in targets):
                given += [value, *(each for each in targets if isinstance(each, ast.Name))]
            case ast.Assign(targets, value) if re.search(r"\bpatch\b", ast.unparse(value)):
                given += [value, *targets]
    return {(node.id,) for each in given for node in ast.walk(each) if isinstance(node, ast.Name)}


def delegates(statement: ast.stmt) -> Iterator[Dotted]:
    """The objects that do an agent's work: `bot` in `answer = bot.run`, or in a function using `bot.run(prompt)`."""
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name | ast.Attribute):
        yield dotted(statement.value)
    if isinstance(statement, Function) and statement.args.args:
        results = [node for node in ast.walk(statement) if isinstance(node, ast.Return | ast.Assign)]
        for call in (node for result in results for node in ast.walk(result) if isinstance(node, ast.Call)):
            given = {dotted(node) for each in [*call.args, *call.keywords] for node in ast.walk(each)}
            if (statement.args.args[0].arg,) in given:
                yield dotted(call.func)


def names_set_by(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement defines or alters."""
    if isinstance(statement, Definition):
        return {statement.name}
    names = {symbol.get_name() for symbol in _scope(statement).get_symbols() if symbol.is_assigned()}
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr):
            names.update(dotted(node.value)[:1])
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            names.update(dotted(node)[:1])
    return names


def names_used_by(statement: ast.stmt) -> set[Dotted]:
    """Dotted names that start outside the statement, or at an import inside it. Local variables are left out."""
    outer = set(_outer_names(_scope(statement)))
    inner_links = {node.value for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.Attribute))
    return {name for node in nodes if node not in inner_links and (name := dotted(node)) and name[0] in outer}


def dotted(node: ast.AST) -> Dotted:
    """The dotted name that an expression starts with: `a.b` for `a.b[0].c()`."""
    name: Dotted = ()
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        name = (node.attr, *name) if isinstance(node, ast.Attribute) else ()
        node = node.func if isinstance(node, ast.Call) else node.value
    return (node.id, *name) if isinstance(node, ast.Name) else ()


def mutations(code: ast.AST, mutators: Mutators) -> Iterator[Dotted]:
    """Each name whose object the code changes, itself or through one of the `mutators`."""
    aliases: dict[str, Dotted] = {}
    changed: list[Dotted] = []
    for node in ast.walk(code):
        match node:
            case ast.Global(names):
                changed += [(name,) for name in names]
            case ast.Assign([target], value) | ast.NamedExpr(target, value) | ast.For(target, value):
                names = [each.id for each in getattr(target, "elts", [target]) if isinstance(each, ast.Name)]
                aliases |= dict.fromkeys(names, _owner(value))
            case ast.Attribute(value, attribute, ast.Store() | ast.Del()) if _owner(value):
                changed.append((*_owner(value), attribute))
            case ast.Subscript(value, _, ast.Store() | ast.Del()):
                changed.append(_owner(value))
            case ast.Call(ast.Name(verb) | ast.Attribute(attr=verb) as function, arguments, keywords):
                given: dict[str | int | None, ast.expr] = dict(enumerate(arguments))
                given |= {keyword.arg: keyword.value for keyword in keywords}
                given["self"] = function.value if isinstance(function, ast.Attribute) else ast.Constant(None)
                changed += [_owner(given[key]) for key in mutators.get(verb, ()) if key in given]
                changed += [_owner(given["self"])] if verb in _MUTATING_METHODS else []
    for name in filter(None, changed):
        yield from filter(None, [name, aliases.get(name[0])])


def mutators_in(statements: list[ast.stmt]) -> Mutators:
    """The functions and methods among these statements that change what they are given, themselves or by a call."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    functions = [node for node in nodes if isinstance(node, Function) and node.name != "__init__"]
    found: dict[str, set[str | int]] = {}
    known = -1
    while known < (count := sum(map(len, found.values()))):
        known = count
        for function in functions:
            changed = {name[0] for name in mutations(function, found)}
            names = [argument.arg for argument in function.args.args]
            is_method = names[:1] in (["self"], ["cls"])
            for position, name in enumerate(names, -is_method):
                if name in changed:
                    found.setdefault(function.name, set()).update([name, position] if position >= 0 else ["self"])
    return found


def without_notes(module: ast.Module) -> ast.Module:
    """The module without its docstrings, and without the type hints that nothing can act on."""
    for node in ast.walk(module):
        # A decorator may act on a function's hints, as a class may on its fields'.
        if isinstance(node, Function) and not node.decorator_list:
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        if isinstance(node, Definition) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return module


def outline_of(judge: UserFunction) -> object:
    """A Python judge's fingerprint, as baselines store it: only its own code, since the canary watches the rest."""
    function = judge.load()
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(function, "__code__", None)
    return _written_code(code) if code else None


@lru_cache(maxsize=64)
def _written_code(code: CodeType) -> object:
    """None if the source is not to be had, as at an interactive prompt."""
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, Function | ast.Lambda):
            first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            if (first_line, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                return _outline([node.args, node.body])
    return None


def _outline(node: object) -> object:
    """Like `ast.dump`, without the empty fields and strings that come and go between Python versions."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if isinstance(node, ast.JoinedStr):
        return [_outline(part) for part in node.values if not isinstance(part, ast.Constant) or part.value]
    if isinstance(node, ast.AST):
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return ascii(node)


def _owner(node: ast.expr) -> Dotted:
    """The name of the object that the expression is, or is a part of. A copy belongs to nothing."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name(name), [], []):
            return (name,)
        case ast.Attribute(value, attribute) if _owner(value):
            return (*_owner(value), attribute)
        case ast.Subscript(value, index) if not isinstance(index, ast.Slice):
            return _owner(value)
        case ast.Call(ast.Attribute(value, method)) if method in _VIEWING_METHODS:
            return _owner(value)
    return ()


def _scope(statement: ast.stmt) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(statement), "<suite>", "exec")


def _outer_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() or symbol.is_imported())
    for child in scope.get_children():
        yield from _outer_names(child)
