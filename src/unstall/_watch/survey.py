"""One walk over everything that a dataset can reach, which digests it and notes what is special.

Digests can be compared only within one process: some objects enter by their identity.
"""

import copyreg
import dataclasses
import itertools
import marshal
import os
import pickle
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from unstall import _torch
from unstall._transport.memory import view_of
from unstall._watch import code, kinds
from unstall._watch.kinds import PRIMITIVES, Kind

# What each step is charged, in seconds. Fixed prices make the verdict the same on every run and machine.
_PER_OBJECT = 3e-6
_PER_ENTRY = 4e-8
_PER_PICKLED_BYTE = 8e-9
_PER_HASHED_BYTE = 1e-10
# Past its budget the walk skims on for this long, to find generators and shared memory.
_SKIM_SECONDS = 0.1
_SKIMMED_ENTRIES = 32
_NUMBERS = frozenset({bool, int, float})
_LONG = 256  # longer containers are left to pickle, which walks them in C


@dataclasses.dataclass
class Survey:
    digest: int = 0
    doubt: str | None = None  # why an equal digest would not prove that nothing changed
    live: bool = False
    names: set[str] = dataclasses.field(default_factory=set)  # all that the user's functions mention
    generators: list[Any] = dataclasses.field(default_factory=list)
    classes: list[type] = dataclasses.field(default_factory=list)  # the user's own
    objects: dict[int, Any] = dataclasses.field(default_factory=dict)
    blanks: set[tuple[int, Any]] = dataclasses.field(default_factory=set)  # owner and key of each None
    pinned: list[Any] = dataclasses.field(default_factory=list)  # kept, so that their ids are not used again


def survey_trainer(roots: list[Any], budget: float, hashing: bool = True) -> Survey:
    """Survey the trainer's dataset, with the surroundings that a new worker would inherit."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    environment = getattr(os.environ, "_data", os.environ)  # decoding it takes ten times as long
    surroundings = [hash(frozenset(environment.items())), folder, torch.get_default_dtype()]
    found = _Walk(budget, hashing).run([*roots, *surroundings])
    found.objects.clear()  # or data that the user replaces would stay in memory
    return found


def survey_worker(roots: list[Any], budget: float, hashing: bool, baseline: Survey | None = None) -> Survey:
    """Survey a worker's copy. Handles that were opened since the baseline are passed over."""
    return _Walk(budget, hashing, in_worker=True, baseline=baseline).run(roots)


def survey_data(roots: list[Any], budget: float, baseline: Survey | None = None) -> Survey:
    """As `survey_worker`, but generators too may come and go."""
    walk = _Walk(budget, True, in_worker=True, baseline=baseline)
    walk.skips_generators = True
    return walk.run(roots)


class _OverBudgetError(Exception):
    pass


class _Walk:
    skips_generators = False

    def __init__(self, budget: float, hashing: bool, in_worker: bool = False, baseline: Survey | None = None) -> None:
        self._left, self._hashing, self._in_worker, self._baseline = budget, hashing, in_worker, baseline
        self._found = Survey()
        self._tokens: list[Any] = []
        self._hash = xxhash.xxh3_128()
        self._queue: deque[Any] = deque()
        self._ordinals: dict[int, int] = {}
        self._own_packages: set[str] = set()

    def run(self, roots: list[Any]) -> Survey:
        for root in roots:
            self.add(root)
        while self._queue and self._left > -_SKIM_SECONDS:  # breadth first, so that the nearest are never cut off
            value = self._queue.popleft()
            self._left -= _PER_OBJECT
            try:
                self._tokens.append(type(value).__name__)
                _VISITS[kinds.kind_of(type(value))](self, value)
            except Exception:
                self._opaque(value)
        if self._left < 0:
            self._too_large()
        self._hash.update(marshal.dumps(self._tokens, 2))
        self._found.digest = self._hash.intdigest()
        return self._found

    def add(self, value: Any) -> None:
        cls = type(value)
        if cls in PRIMITIVES:
            if (cls is str or cls is bytes) and len(value) > 4096:
                if self._affords(len(value)):
                    self._hash.update(value if cls is bytes else value.encode(errors="surrogatepass"))
                self._left -= len(value) * _PER_HASHED_BYTE  # it is often a copy made for the purpose
                self._tokens.append([len(value)])
            else:
                self._tokens.append(value)
            return
        ordinal = self._ordinals.get(id(value))
        if ordinal is None:
            ordinal = self._ordinals[id(value)] = len(self._ordinals)
            self._found.objects[id(value)] = value
            self._queue.append(value)
        self._tokens.append((ordinal,))

    def write(self, data: Any) -> None:
        """Where the pickler of long containers writes."""
        self._hash.update(data)
        self.charge(memoryview(data).nbytes * _PER_PICKLED_BYTE)

    def charge(self, seconds: float) -> None:
        self._left -= seconds
        if self._left - len(self._queue) * _PER_OBJECT < 0:
            raise _OverBudgetError

    def _too_large(self) -> None:
        self._found.doubt = self._found.doubt or "the dataset is too large to check for changes cheaply"

    def _is_own(self, module: Any) -> bool:
        return code.is_own(module) or code.package_of(module) in self._own_packages

    def _is_new_handle(self, value: Any) -> bool:
        if self._baseline is None or type(value) in PRIMITIVES or id(value) in self._baseline.objects:
            return False
        return kinds.looks_like_handle(value, self._baseline.objects)

    def _entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        for key, value in entries:
            if self.skips_generators and (value is None or kinds.kind_of(type(value)) is Kind.GENERATOR):
                continue
            if self._in_worker:
                if self._is_new_handle(value):
                    if self._baseline is None or (id(owner), key) not in self._baseline.blanks:
                        continue
                    value = None
                elif value is None:
                    self._found.blanks.add((id(owner), key))
            self.add(key)
            self.add(value)
        self._tokens.append(())

    def _constant(self, value: Any) -> None:
        self._tokens.append([id(value)])
        self._found.pinned.append(value)

    def _live(self, value: Any) -> None:
        self._found.live = True
        self._constant(value)

    def _opaque(self, value: Any) -> None:
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        self._found.doubt = self._found.doubt or f"the dataset holds a {name}, which cannot be checked for changes"
        self._tokens.append(None)

    def _generator(self, value: Any) -> None:
        """Its state is left out: workers seed it for each sample."""
        if not kinds.is_global_generator(value) and str(getattr(value, "device", "cpu")) == "cpu":
            self._found.generators.append(value)

    def _text(self, value: Any) -> None:
        self._tokens.append(repr(value))

    def _attributes(self, value: Any) -> None:
        cls = type(value)
        if self._in_worker and kinds.is_known_handle(value):
            return self._constant(value)
        if Dataset in cls.__mro__ and not cls.__module__.startswith("torch"):
            self._own_packages.add(code.package_of(cls.__module__))  # users install their own projects too
        self.add(cls)
        entries = list(vars(value).items()) if _has_dict(value) else []
        if code.package_of(cls.__module__) == "pandas":
            entries = list(_without_cache(dict(entries)).items())
        for base in cls.__mro__:
            if "__slots__" in vars(base):
                entries += _slots(base, value)
        return self._entries(value, entries)

    def _sequence(self, value: Any) -> None:
        cls = type(value)
        if cls is not list and cls is not tuple:
            self._attributes(value)
            base: Any = next(base for base in (list, tuple, set, frozenset, deque) if issubclass(cls, base))
            value = list(base.__iter__(value))
        if len(value) > _LONG:
            if self._pickle(value):
                return
            value = value[:: len(value) // _SKIMMED_ENTRIES]
        self._left -= len(value) * _PER_ENTRY
        if _NUMBERS.issuperset(map(type, value)):
            self._tokens.append(tuple(value))
            return
        for item in value:
            self.add(None if self._is_new_handle(item) else item)
        self._tokens.append(())

    def _mapping(self, value: Any) -> None:
        owner = value
        if type(value) is not dict:
            self._attributes(value)
            self.add(getattr(type(value), "default_factory", None) and value.default_factory)
            plain = isinstance(value, dict) and not hasattr(type(value), "move_to_end")
            value = dict(dict.items(value) if plain else value.items())
        entries: Iterable[tuple[Any, Any]] = value.items()
        if len(value) > _LONG:
            if self._pickle(value):
                return
            entries = itertools.islice(entries, _SKIMMED_ENTRIES)
        else:
            self._left -= len(value) * _PER_ENTRY
        self._entries(owner, list(entries))

    def _pickle(self, container: Any) -> bool:
        self._tokens.append(len(container))
        if len(container) * _PER_ENTRY < self._left:
            try:
                _ContainerPickler(self).dump(container)
                return True
            except (_OverBudgetError, RecursionError):
                pass
        self._too_large()
        return False

    def _affords(self, size: int) -> bool:
        if size * _PER_HASHED_BYTE > self._left:
            self._too_large()
            return False
        self._left -= size * _PER_HASHED_BYTE
        return self._hashing

    def _tensor(self, value: torch.Tensor) -> None:
        if type(value) is not torch.Tensor or value.__dict__:
            self._attributes(value)
        self._tokens.append(f"{value.dtype}{tuple(value.shape)}{value.requires_grad}")
        if not value.is_cpu or value.layout is not torch.strided or value.is_quantized or not _has_bytes(value):
            self._tokens += [id(value), _torch.tensor_version(value)]
            return self._opaque(value)
        self._tokens += [value.stride(), value.is_conj(), value.is_neg()]
        if value.is_shared():
            self._tokens.append(value.data_ptr())
            return self._live(value)
        size = value.nbytes
        if size and not value.is_contiguous():  # everything from its first element to its last
            size = value.itemsize * (1 + sum((n - 1) * s for n, s in zip(value.shape, value.stride(), strict=True)))
        if self._affords(size):
            self._hash.update(view_of(value.data_ptr(), size))
        else:
            self._tokens += [value.data_ptr(), _torch.tensor_version(value)]
        return None

    def _array(self, value: Any) -> None:
        if type(value) is not np.ndarray and type(value) is not np.memmap:
            self._attributes(value)
        self._tokens += [value.dtype.str, value.dtype.names, value.shape, value.strides]
        if self._is_shared(value):
            return
        value = np.asarray(value)
        if value.dtype.hasobject:
            if value.size * _PER_ENTRY > self._left:
                self._too_large()
                value = value.flat[:_SKIMMED_ENTRIES]
            self._sequence(value.ravel().tolist())
        elif self._affords(value.nbytes * (1 if value.flags.forc else 10)):  # gaps cost a copy
            dense = value if value.flags.forc else value.copy()
            self._hash.update(view_of(dense.ctypes.data, dense.nbytes))
        else:
            self._tokens += [value.ctypes.data, value.flat[:: value.size // _LONG + 1].tobytes()]

    def _buffer(self, value: Any) -> None:
        if not self._is_shared(value):
            with memoryview(value) as view:
                if self._affords(view.nbytes):
                    self._hash.update(view if view.c_contiguous else view.tobytes())

    def _is_shared(self, value: Any) -> bool:
        sharing = kinds.sharing_of(value)
        if sharing is not None:
            _VISITS[sharing](self, value)
        return sharing is not None

    def _function(self, value: types.FunctionType) -> None:
        self._constant(value.__code__)
        cells = value.__closure__ or ()
        self._entries(value, [(number, _contents(cell)) for number, cell in enumerate(cells)])
        if not self._is_own(value.__globals__.get("__name__", "__main__")):
            return
        self._entries(
            value, [("defaults", value.__defaults__), ("keywords", value.__kwdefaults__), *vars(value).items()]
        )
        names = code.names_in(value.__code__)
        self._found.names.update(names.all)
        self._namespace(value.__globals__, names.globals, names.all, set())
        modules = [value.__globals__.get(name) for name in names.passed_on]
        for module in modules + code.imported_modules(names, value.__globals__.get("__package__")):
            is_new = self._baseline is not None and id(module) not in self._baseline.objects
            if type(module) is types.ModuleType and not is_new and self._is_own(module.__name__):
                self.add(module)

    def _namespace(self, space: Mapping[str, Any], names: Iterable[str], used: Iterable[str], done: set[int]) -> None:
        """The named entries. Of the user's modules among them, only the attributes that the function uses."""
        entries = []
        for name in names:
            value = space.get(name)
            if not issubclass(type(value), types.ModuleType):
                if name in space:
                    entries.append((name, value))
            elif id(value) not in done and self._is_own(vars(value).get("__name__")):
                done.add(id(value))
                self._namespace(vars(value), used, used, done)
        self._entries(space, entries)

    def _wrapper(self, value: Any) -> None:
        if isinstance(value, weakref.ref):
            return self.add(value())
        if hasattr(value, "cache_info"):  # what it remembers can be edited or go stale
            self.add(value.cache_info().currsize)
        for name in ("__name__", "__func__", "__self__", "__wrapped__", "fget"):
            self.add(getattr(value, name, None))
        return None

    def _class(self, value: type) -> None:
        self._constant(value)
        if code.is_foundation(value.__module__) and "<locals>" not in value.__qualname__:
            return
        own = self._is_own(value.__module__)
        if own:
            self._found.classes.append(value)
        entries = []
        for name, member in list(vars(value).items()):
            if isinstance(member, types.FunctionType) and not own:
                self._constant(member)
            elif name.startswith("__") and name.endswith("__"):  # Python adds some of these as it goes
                if own and kinds.kind_of(type(member)) in (Kind.FUNCTION, Kind.WRAPPER):
                    entries.append((name, member))
            elif name != "_abc_impl" and (own or isinstance(member, _CLASS_DATA)):
                entries.append((name, member))
        self._entries(value, entries)
        for base in value.__bases__:
            self.add(base)

    def _module(self, value: types.ModuleType) -> None:
        self._constant(value)
        if self._is_own(vars(value).get("__name__")):
            names = [name for name in vars(value) if not name.startswith("__")]
            self._namespace(vars(value), names, (), {id(value)})

    def _pickled(self, value: Any) -> None:
        if self._in_worker and kinds.is_known_handle(value):
            return self._constant(value)
        if self._left < 0 or kinds.is_undecoded_image(value):  # pickling would decode it, and so change it
            return self._opaque(value) if self._left >= 0 else self._too_large()
        reducer = copyreg.dispatch_table.get(type(value))
        state = reducer(value) if reducer else value.__reduce_ex__(5)
        self.add(type(value))
        if isinstance(state, str):
            return self.add(state)
        for place, part in enumerate(state[1:5]):  # arguments, state, list items, dictionary items
            self.add(list(part) if place >= 2 and part is not None else _without_cache(part))
        return None


_CLASS_DATA = (*PRIMITIVES, list, tuple, dict, set, np.ndarray, torch.Tensor)
_VISITS: dict[Kind, Callable[[_Walk, Any], None]] = {kind: getattr(_Walk, f"_{kind.name.lower()}") for kind in Kind}


class _ContainerPickler(pickle.Pickler):
    """Digests built-in data by itself, and hands every other object back to the walk."""

    def __init__(self, walk: _Walk) -> None:
        super().__init__(walk, 5)
        self._walk = walk

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if kinds.kind_of(type(value)) is Kind.TEXT:
            self._walk.charge(_PER_OBJECT / 3)
            return tuple, (repr(value),)
        self._walk.add(value)
        self._walk.charge(0)
        return tuple, ()


def _without_cache(state: Any) -> Any:
    """pandas pickles the ``_cache`` that reading a column fills."""
    if type(state) is dict and "_cache" in state:
        return {key: value for key, value in state.items() if key != "_cache"}
    if type(state) is tuple and state and type(state[-1]) is dict:
        return (*state[:-1], _without_cache(state[-1]))
    return state


def _has_dict(value: Any) -> bool:
    try:
        return isinstance(object.__getattribute__(value, "__dict__"), dict)
    except AttributeError:
        return False


def _has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() != 0 or tensor.numel() == 0


def _slots(cls: type, value: Any) -> list[tuple[str, Any]]:
    entries = []
    for name, member in vars(cls).items():
        if isinstance(member, types.MemberDescriptorType):
            try:
                entries.append((name, member.__get__(value)))
            except AttributeError:
                continue
    return entries


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
