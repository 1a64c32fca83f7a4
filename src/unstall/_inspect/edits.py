"""Reads a class's methods, to see which attributes they may edit in place, or edit an item of.

``pack`` must leave such lists alone, since an edit to a packed item would be lost.

The analysis goes by names alone. The *sources* of an expression are the names whose value it may be, or be a part of:

- ``rows``: an attribute called ``rows``, of any object; or what a function of that name returns.
- ``load(0)``, ``load(row)``: what the function ``load`` is passed, by position or by keyword.
- ``*rows``: a new collection of the items of ``rows``. Editing it is harmless, but editing one of its items is not.
"""

import ast
import dis
import functools
import inspect
import textwrap
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from unstall._inspect import code
from unstall._inspect.ownership import is_core_module, is_user_module

# These edit their first argument, even when they are called as an attribute: `random.shuffle(rows)`.
_EDITING_FUNCTIONS = frozenset({"shuffle", "heappush", "heappop", "insort"})
_EDITING_CALLS = _EDITING_FUNCTIONS | frozenset(
    {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "update", "setdefault"}
    | {"add", "discard", "fill", "setattr"}
)
# These return the very objects that they were given, or their items.
_ALIASING_CALLS = frozenset(
    {"get", "values", "items", "enumerate", "zip", "reversed", "iter", "next", "choice", "sample", "choices"}
    | {"min", "max", "from_numpy", "as_tensor", "asarray", "view", "reshape", "numpy"}
)
# These return a new collection of the same items.
_COLLECTING_CALLS = frozenset({"list", "tuple", "sorted", "filter"})
_COLLECTION_PREFIX = "*"
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")

_NamedFunction = tuple[str, types.FunctionType]


@functools.lru_cache(maxsize=256)
def edited_attributes(cls: type) -> frozenset[str]:
    """The names of the attributes that the class's methods may edit, among the other sources that they may edit.

    The constructor is left out, and so are the methods that only it calls: they have run already.
    """
    methods = [method for base in cls.__mro__ for method in _methods_of(base)]
    functions = _with_helpers(methods)
    run_later = _run_after_construction(functions)
    finder = _EditFinder()
    for name, function in functions:
        if name in run_later:
            finder.read(name, function)
    return frozenset(_reachable(finder.edited, finder.aliases))


def _methods_of(cls: type) -> Iterator[_NamedFunction]:
    """The methods and property getters that a class itself defines, without their decorators."""
    if is_core_module(cls.__module__):
        return
    for name, member in vars(cls).items():
        function: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if not isinstance(function, types.FunctionType):
            continue
        unwrapped = inspect.unwrap(function)
        if hasattr(unwrapped, "__code__"):
            yield name, unwrapped


def _with_helpers(methods: list[_NamedFunction]) -> list[_NamedFunction]:
    """The methods, followed by the user's plain functions that they name, directly or through each other."""
    functions = list(methods)
    for _, function in functions:  # the list grows meanwhile, so that the helpers are searched too
        for name in code.names_in(function.__code__).globals:
            helper = function.__globals__.get(name)
            if type(helper) is not types.FunctionType or not is_user_module(helper.__module__):
                continue
            if (name, helper) not in functions:
                functions.append((name, helper))
    return functions


def _run_after_construction(functions: list[_NamedFunction]) -> set[str]:
    """The names of the functions that may still run once the object has been made."""
    mentions: defaultdict[str, set[str]] = defaultdict(set)
    for name, function in functions:
        mentions[name].update(code.names_in(function.__code__).all)
    used_by_constructors = _reachable(set(_CONSTRUCTORS), mentions)
    entry_points = (mentions.keys() - used_by_constructors) | {"__getitem__", "__iter__"}
    return _reachable(entry_points, mentions).difference(_CONSTRUCTORS)


def _reachable(roots: set[str], links: Mapping[str, set[str]]) -> set[str]:
    """The roots, and every name that a chain of links leads to from them."""
    reached = set(roots)
    pending = list(roots)
    while pending:
        new_names = links.get(pending.pop(), set()) - reached
        reached |= new_names
        pending += new_names
    return reached


def _is_editing_call(name: str) -> bool:
    is_torch_in_place = name.endswith("_") and not name.startswith("_")
    return is_torch_in_place or name in _EDITING_CALLS


class _EditFinder(ast.NodeVisitor):
    """Follows attributes into local variables, in the order of the source, and from one function to another.

    One finder reads all the functions of one class, within a call of `edited_attributes`.
    """

    def __init__(self) -> None:
        self.edited: set[str] = set()
        # For each source, the other sources that it may be: what an attribute was assigned, what a function returns,
        # or what it is passed.
        self.aliases: defaultdict[str, set[str]] = defaultdict(set)
        self._function_name = ""
        self._locals: dict[str, set[str]] = {}  # the sources of each local variable, at this point of the function
        self._branch_depth = 0

    def read(self, name: str, function: types.FunctionType) -> None:
        """Note what one function edits, stores and returns."""
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError, TypeError):
            self._read_bytecode(name, function)
            return
        parameters = [
            parameter for parameter in inspect.signature(function).parameters if parameter not in ("self", "cls")
        ]
        self._function_name = name
        self._locals = {}
        for position, parameter in enumerate(parameters):
            self._locals[parameter] = {f"{name}({position})", f"{name}({parameter})"}
        self.visit(tree)

    def _read_bytecode(self, name: str, function: types.FunctionType) -> None:
        """For a function that was typed at a prompt. If it edits anything, that may be whatever it names."""
        mentioned = set(code.names_in(function.__code__).all)
        self.aliases[name] |= mentioned
        # STORE_SUBSCR or DELETE_SUBSCR.
        edits_an_item = any(instruction.opname.endswith("E_SUBSCR") for instruction in dis.get_instructions(function))
        if edits_an_item or any(map(_is_editing_call, mentioned)):
            self.edited |= mentioned

    def generic_visit(self, node: ast.AST) -> None:
        self._enter(node)
        if isinstance(node, ast.If | ast.For | ast.While | ast.Try | ast.Match):
            self._branch_depth += 1
            super().generic_visit(node)
            self._branch_depth -= 1
        else:
            super().generic_visit(node)
        self._leave(node)

    def _enter(self, node: ast.AST) -> None:
        """Before a node's children: note edits and arguments, and bind the variables of loops."""
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                self.edited |= self._sources(node.value)
            case ast.AugAssign():
                self.edited |= self._sources(node.target)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                self._note_call(name, node)
            case ast.For():
                self._bind(node.target, self._item_sources(node.iter))
            case ast.ListComp() | ast.GeneratorExp():
                self._bind_comprehension(node.generators)

    def _leave(self, node: ast.AST) -> None:
        """After a node's children: bind what it assigns, and note what it returns."""
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._bind(target, self._sources(node.value))
            case ast.AnnAssign() | ast.NamedExpr():
                self._bind(node.target, self._sources(node.value))
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                self.aliases[self._function_name] |= self._sources(node.value)

    def _note_call(self, name: str, call: ast.Call) -> None:
        if _is_editing_call(name):
            is_function = isinstance(call.func, ast.Name) or name in _EDITING_FUNCTIONS
            if is_function and call.args:
                self.edited |= self._sources(call.args[0])
            else:
                self.edited |= self._sources(call.func)
            return
        for position, argument in enumerate(call.args):
            self.aliases[f"{name}({position})"] |= self._sources(argument)
        for keyword in call.keywords:
            self.aliases[f"{name}({keyword.arg})"] |= self._sources(keyword.value)

    def _sources(self, node: ast.AST | None) -> set[str]:
        """The names whose value an expression may be, or be a part of."""
        match node:
            case ast.Name(id=name):
                return self._locals.get(name, set())
            case ast.Attribute(value=value, attr=name):
                return {name} | self._sources(value)
            case ast.Subscript(value=ast.Name(id="self")):
                return {"__getitem__"}
            case ast.Subscript(value=value) | ast.Starred(value=value):
                return self._sources(value)
            case ast.IfExp(body=if_true, orelse=if_false):
                return self._sources_of_all([if_true, if_false])
            case ast.Tuple(elts=parts) | ast.BoolOp(values=parts):
                return self._sources_of_all(parts)
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                self._bind_comprehension(node.generators)
                return self._collection_sources(item)
            case ast.Call(func=ast.Name(id=name), args=[*_, iterable]) if name in _COLLECTING_CALLS:
                return self._collection_sources(iterable)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                if name in _ALIASING_CALLS:
                    return self._sources_of_all([node.func, *node.args])
                return {name}
        return set()

    def _sources_of_all(self, nodes: Iterable[ast.AST]) -> set[str]:
        sources: set[str] = set()
        for node in nodes:
            sources |= self._sources(node)
        return sources

    def _item_sources(self, node: ast.AST) -> set[str]:
        """The sources of what a loop takes from the expression."""
        return {source.removeprefix(_COLLECTION_PREFIX) for source in self._sources(node)}

    def _collection_sources(self, node: ast.AST) -> set[str]:
        """The sources of a new collection, whose items come from the expression."""
        return {_COLLECTION_PREFIX + source for source in self._item_sources(node)}

    def _bind(self, target: ast.AST, sources: set[str]) -> None:
        """Note an assignment. Each name that a tuple or a list unpacks into gets all the sources."""
        for node in getattr(target, "elts", [target]):
            if isinstance(node, ast.Name):
                if self._branch_depth:  # if the branch is not taken, it keeps the value that it had
                    self._locals[node.id] = sources | self._sources(node)
                else:
                    self._locals[node.id] = sources
            elif isinstance(node, ast.Tuple | ast.List):
                self._bind(node, sources)
            elif isinstance(node, ast.Attribute):
                self.aliases[node.attr] |= sources

    def _bind_comprehension(self, loops: list[ast.comprehension]) -> None:
        for loop in loops:
            # The variable keeps its old sources too, since it has its old value again after the comprehension.
            self._bind(loop.target, self._item_sources(loop.iter) | self._sources(loop.target))
