"""Reads a class's methods, to see which attributes they may edit in place, or edit an item of."""

import ast
import dis
import functools
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from unstall._watch import code

_EDITING = frozenset(
    {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "update", "setdefault"}
    | {"add", "discard", "fill", "shuffle", "setattr", "heappush", "heappop", "insort"}
)
# These give the very objects that they were given, or their items.
_PASSING_ON = frozenset(
    {"get", "values", "items", "enumerate", "zip", "reversed", "iter", "next", "choice", "sample", "choices"}
    | {"from_numpy", "as_tensor", "asarray", "view", "reshape", "numpy"}
)
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")


@functools.lru_cache(maxsize=256)
def edited_attributes(cls: type) -> frozenset[str]:
    """Leaves out the constructor, and the methods that only it names: they have run already."""
    functions = [(name, function) for base in cls.__mro__ for name, function in _functions_of(base)]
    named = {name: set[str]() for name, _ in functions}
    for name, function in functions:
        named[name].update(code.names_in(function.__code__).all)

    def reached_from(roots: set[str]) -> set[str]:
        more = roots.union(*(named[name] for name in roots & named.keys()))
        return roots if more == roots else reached_from(more)

    later = reached_from(named.keys() - reached_from(set(_CONSTRUCTORS)) | {"__getitem__", "__iter__"})
    later -= set(_CONSTRUCTORS)
    return frozenset().union(*(_edited_by(function) for name, function in functions if name in later))


def _functions_of(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    if not code.is_foundation(cls.__module__):
        for name, member in vars(cls).items():
            function: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(function, types.FunctionType) and hasattr(function := inspect.unwrap(function), "__code__"):
                yield name, function


def _edited_by(function: types.FunctionType) -> set[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):  # typed at a prompt: if it edits anything, it may be any of these
        names = set(code.names_in(function.__code__).all)
        stores = any(step.opname.endswith("E_SUBSCR") for step in dis.get_instructions(function))
        return names if stores or any(map(_is_editing, names)) else set()
    reader = _Reader()
    reader.visit(tree)
    return reader.edited


def _is_editing(name: str) -> bool:
    return name in _EDITING or (name.endswith("_") and not name.startswith("_"))


class _Reader(ast.NodeVisitor):
    """Follows attributes into local variables, in the order of the source."""

    def __init__(self) -> None:
        self.edited: set[str] = set()
        self._locals: dict[str, set[str]] = {}
        self._branches = 0

    def _sources(self, node: ast.AST | None) -> set[str]:
        """The attributes that the value of an expression may be, or be a part of."""
        match node:
            case ast.Name(id=name):
                return self._locals.get(name, set())
            case ast.Attribute(value=value, attr=name):
                return {name} | self._sources(value)
            case ast.Subscript(value=value) | ast.Starred(value=value):
                return self._sources(value)
            case ast.IfExp(body=one, orelse=other):
                return self._sources(one) | self._sources(other)
            case ast.Tuple(elts=parts) | ast.BoolOp(values=parts):
                return set[str]().union(*map(self._sources, parts))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as callee) if name in _PASSING_ON:
                return self._sources(callee).union(*map(self._sources, node.args))
        return set()

    def _bind(self, target: ast.AST, value: ast.AST | None) -> None:
        sources = self._sources(value)
        for node in getattr(target, "elts", [target]):
            if isinstance(node, ast.Name):  # in a branch that is not taken, it keeps the value it had
                self._locals[node.id] = sources | self._sources(node) if self._branches else sources
            elif isinstance(node, ast.Tuple | ast.List):
                self._bind(node, value)

    def generic_visit(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                self.edited |= self._sources(node.value)
            case ast.AugAssign():
                self.edited |= self._sources(node.target)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as callee) if _is_editing(name):
                is_function = isinstance(callee, ast.Name) or name in ("shuffle", "heappush", "heappop", "insort")
                self.edited |= self._sources(node.args[0] if is_function and node.args else callee)
            case ast.For():
                self._bind(node.target, node.iter)
        is_branch = isinstance(node, ast.If | ast.For | ast.While | ast.Try | ast.Match)
        self._branches += is_branch
        super().generic_visit(node)
        self._branches -= is_branch
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._bind(target, node.value)
            case ast.AnnAssign() | ast.NamedExpr():
                self._bind(node.target, node.value)
