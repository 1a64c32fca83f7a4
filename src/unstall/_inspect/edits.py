"""Reads a class's methods, to see which attributes they may edit in place, or edit an item of."""

import ast
import dis
import functools
import inspect
import textwrap
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from unstall._inspect import code

_EDITING = frozenset(
    {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "update", "setdefault"}
    | {"add", "discard", "fill", "shuffle", "setattr", "heappush", "heappop", "insort"}
)
# These give the very objects that they were given, or their items.
_PASSING_ON = frozenset(
    {"get", "values", "items", "enumerate", "zip", "reversed", "iter", "next", "choice", "sample", "choices"}
    | {"min", "max", "from_numpy", "as_tensor", "asarray", "view", "reshape", "numpy"}
)
# These give a new collection of the same items. Editing it is harmless, and editing what a loop takes from it is not.
_COLLECTING = frozenset({"list", "tuple", "sorted", "filter"})
_ITEMS_OF = "*"
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")


@functools.lru_cache(maxsize=256)
def edited_attributes(cls: type) -> frozenset[str]:
    """Leaves out the constructor, and the methods that only it names: they have run already."""
    functions = _with_helpers([pair for base in cls.__mro__ for pair in _functions_of(base)])
    named = defaultdict[str, set[str]](set)
    for name, function in functions:
        named[name].update(code.names_in(function.__code__).all)
    later = _reached(named.keys() - _reached(set(_CONSTRUCTORS), named) | {"__getitem__", "__iter__"}, named)
    reader = _EditFinder()
    for name, function in functions:
        if name in later and name not in _CONSTRUCTORS:
            reader.read(name, function)
    return frozenset(_reached(reader.edited, reader.stands_for))


def _reached(roots: set[str], links: Mapping[str, set[str]]) -> set[str]:
    more = roots.union(*(links[name] for name in roots & links.keys()))
    return roots if more == roots else _reached(more, links)


def _with_helpers(functions: list[tuple[str, types.FunctionType]]) -> list[tuple[str, types.FunctionType]]:
    """Adds the user's plain functions that they name."""
    for _, function in functions:
        for name in code.names_in(function.__code__).globals:
            helper = function.__globals__.get(name)
            if type(helper) is types.FunctionType and code.is_own(helper.__module__):
                functions += [] if (name, helper) in functions else [(name, helper)]
    return functions


def _functions_of(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    if not code.is_foundation(cls.__module__):
        for name, member in vars(cls).items():
            function: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(function, types.FunctionType) and hasattr(function := inspect.unwrap(function), "__code__"):
                yield name, function


def _is_editing(name: str) -> bool:
    return name in _EDITING or (name.endswith("_") and not name.startswith("_"))


class _EditFinder(ast.NodeVisitor):
    """Follows attributes into local variables, in the order of the source, and from one function to another."""

    def __init__(self) -> None:
        self.edited: set[str] = set()
        # What an attribute was given, what a function `f` returns and, as ``f(0)`` or ``f(name)``, what it is passed.
        self.stands_for = defaultdict[str, set[str]](set)
        self._function = ""
        self._locals: dict[str, set[str]] = {}
        self._branches = 0

    def read(self, name: str, function: types.FunctionType) -> None:
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError, TypeError):  # typed at a prompt: if it edits anything, it may be any of these
            names = set(code.names_in(function.__code__).all)
            self.stands_for[name] |= names
            stores = any(step.opname.endswith("E_SUBSCR") for step in dis.get_instructions(function))
            self.edited |= names if stores or any(map(_is_editing, names)) else set()
            return
        parameters = [one for one in inspect.signature(function).parameters if one not in ("self", "cls")]
        self._function = name
        self._locals = {one: {f"{name}({place})", f"{name}({one})"} for place, one in enumerate(parameters)}
        self.visit(tree)

    def _sources(self, node: ast.AST | None) -> set[str]:
        """The attributes that the value of an expression may be, or be a part of."""
        match node:
            case ast.Name(id=name):
                return self._locals.get(name, set())
            case ast.Attribute(value=value, attr=name):
                return {name} | self._sources(value)
            case ast.Subscript(value=ast.Name(id="self")):
                return {"__getitem__"}
            case ast.Subscript(value=value) | ast.Starred(value=value):
                return self._sources(value)
            case ast.IfExp(body=one, orelse=other):
                return self._sources(one) | self._sources(other)
            case ast.Tuple(elts=parts) | ast.BoolOp(values=parts):
                return set[str]().union(*map(self._sources, parts))
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                self._bind_loops(node.generators)
                return {_ITEMS_OF + source for source in self._items(item)}
            case ast.Call(func=ast.Name(id=name), args=[*_, whole]) if name in _COLLECTING:
                return {_ITEMS_OF + source for source in self._items(whole)}
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as callee):
                return self._sources(callee).union(*map(self._sources, node.args)) if name in _PASSING_ON else {name}
        return set()

    def _items(self, node: ast.AST) -> set[str]:
        return {source.removeprefix(_ITEMS_OF) for source in self._sources(node)}

    def _bind(self, target: ast.AST, sources: set[str]) -> None:
        for node in getattr(target, "elts", [target]):
            if isinstance(node, ast.Name):  # in a branch that is not taken, it keeps the value it had
                self._locals[node.id] = sources | self._sources(node) if self._branches else sources
            elif isinstance(node, ast.Tuple | ast.List):
                self._bind(node, sources)
            elif isinstance(node, ast.Attribute):
                self.stands_for[node.attr] |= sources

    def _bind_loops(self, loops: list[ast.comprehension]) -> None:
        for loop in loops:  # after the comprehension, the name has its old value again
            self._bind(loop.target, self._items(loop.iter) | self._sources(loop.target))

    def generic_visit(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                self.edited |= self._sources(node.value)
            case ast.AugAssign():
                self.edited |= self._sources(node.target)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as callee) if _is_editing(name):
                is_function = isinstance(callee, ast.Name) or name in ("shuffle", "heappush", "heappop", "insort")
                self.edited |= self._sources(node.args[0] if is_function and node.args else callee)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                for place, argument in [*enumerate(node.args), *((one.arg, one.value) for one in node.keywords)]:
                    self.stands_for[f"{name}({place})"] |= self._sources(argument)
            case ast.For():
                self._bind(node.target, self._items(node.iter))
            case ast.ListComp() | ast.GeneratorExp():
                self._bind_loops(node.generators)
        is_branch = isinstance(node, ast.If | ast.For | ast.While | ast.Try | ast.Match)
        self._branches += is_branch
        super().generic_visit(node)
        self._branches -= is_branch
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._bind(target, self._sources(node.value))
            case ast.AnnAssign() | ast.NamedExpr():
                self._bind(node.target, self._sources(node.value))
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                self.stands_for[self._function] |= self._sources(node.value)
