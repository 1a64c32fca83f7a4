"""How each kind of object enters the digest, and what it leads on to."""

import contextlib
import copyreg
import functools
import itertools
import pickle
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from unstall import _torch
from unstall._inspect import code, definitions, kinds
from unstall._inspect.kinds import Kind
from unstall._inspect.walk import PER_ENTRY, PER_OBJECT, OverBudgetError, Walk
from unstall._rng.generators import is_global_generator
from unstall._transport.memory import view_of
from unstall._util.package import package_of

_SKIMMED_ENTRIES = 32
_NUMBERS = frozenset({bool, int, float})
_CHEAP_TO_REDUCE = (functools.partial, types.SimpleNamespace)  # and they often hold a transform
_LONG = 256  # longer containers are left to pickle, which walks them in C


def _generator(walk: Walk, value: Any) -> None:
    """Its state is left out: workers seed it for each sample."""
    is_on_cpu = not issubclass(type(value), torch.Generator) or value.device.type == "cpu"
    if is_on_cpu and not is_global_generator(value):
        walk.found.generators.append(value)
    if code.is_own(type(value).__module__):
        walk.add(type(value))
        walk.entries(value, [entry for entry in kinds.attributes_of(value).items() if entry[0] != "gauss_next"])


def _extensible(walk: Walk, value: Any) -> None:
    walk.constant(value)
    if walk.is_own(type(value).__module__):
        _attributes(walk, value)


def _logger(walk: Walk, value: Any) -> None:
    walk.constant(value)
    walk.tokens.append(int(value.getEffectiveLevel()))


def _text(walk: Walk, value: Any) -> None:
    walk.tokens.append(repr(value))


def _attributes(walk: Walk, value: Any) -> None:
    cls = type(value)
    if walk.in_worker and kinds.is_known_handle(value):
        return walk.constant(value)
    if Dataset in cls.__mro__:  # users install their own projects too, and from an index
        modules = [base.__module__ for base in cls.__mro__ if Dataset in base.__mro__]
        walk.own_packages.update(package_of(name) for name in modules if not name.startswith("torch"))
    walk.add(cls)
    entries = list(kinds.attributes_of(value).items())
    if package_of(cls.__module__) == "pandas":
        entries = list(_without_cache(dict(entries)).items())
    return walk.entries(value, entries + slots_of(value))


def _sequence(walk: Walk, value: Any) -> None:
    cls = type(value)
    if cls is not list and cls is not tuple:
        _attributes(walk, value)
        base: Any = next(base for base in (list, tuple, set, frozenset, deque) if issubclass(cls, base))
        value = list(base.__iter__(value))
    if len(value) > _LONG:
        if _pickle(walk, value):
            return
        value = value[:: len(value) // _SKIMMED_ENTRIES]
    walk.left -= len(value) * PER_ENTRY
    if _NUMBERS.issuperset(map(type, value)):
        walk.tokens.append(tuple(value))
        return
    for item in value:
        walk.add(None if walk.is_new_handle(item) else item)
    walk.tokens.append(())


def _mapping(walk: Walk, value: Any) -> None:
    if definitions.is_lookup(walk, value):
        return
    owner = value
    if type(value) is not dict:
        _attributes(walk, value)
        walk.add(getattr(type(value), "default_factory", None) and value.default_factory)
        # A subclass's own `items` may do much work: transformers' imports every model.
        base: Any = next(base for base in (OrderedDict, dict, types.MappingProxyType) if issubclass(type(value), base))
        value = dict(base.items(value))
    entries: Iterable[tuple[Any, Any]] = value.items()
    if len(value) > _LONG:
        if _pickle(walk, value):
            return
        entries = itertools.islice(entries, _SKIMMED_ENTRIES)
    else:
        walk.left -= len(value) * PER_ENTRY
    walk.entries(owner, list(entries))


def _pickle(walk: Walk, container: Any) -> bool:
    walk.tokens.append(len(container))
    if len(container) * PER_ENTRY < walk.left:
        try:
            _ContainerPickler(walk).dump(container)
            return True
        except (OverBudgetError, RecursionError):
            pass
    walk.too_large()
    return False


def _tensor(walk: Walk, value: torch.Tensor) -> None:
    if type(value) is not torch.Tensor or value.__dict__:
        _attributes(walk, value)
    walk.tokens.append(f"{value.dtype}{tuple(value.shape)}{value.requires_grad}")
    if not value.is_cpu or value.layout is not torch.strided or value.is_quantized or not _has_bytes(value):
        walk.tokens += [id(value), _torch.tensor_version(value)]
        return walk.opaque(value)
    walk.tokens += [value.stride(), value.is_conj(), value.is_neg()]
    if walk.is_live(value):
        walk.tokens.append(value.data_ptr())
        return walk.live(value)
    walk.found.live = walk.found.live or walk.shared_mappings.hold(value)
    if value.requires_grad and value.is_leaf:
        walk.add(value.grad)
    size = value.nbytes
    if size and not value.is_contiguous():  # everything from its first element to its last
        size = value.itemsize * (1 + sum((n - 1) * s for n, s in zip(value.shape, value.stride(), strict=True)))
    if walk.affords(size):
        walk.hash.update(view_of(value.data_ptr(), size))
    else:
        walk.tokens += [walk.place_of(value), _torch.tensor_version(value)]
    return None


def _array(walk: Walk, value: Any) -> None:
    if type(value) is not np.ndarray and type(value) is not np.memmap:
        _attributes(walk, value)
    walk.tokens += [value.dtype.str, value.dtype.names, value.shape, value.strides]
    if _is_shared(walk, value):
        return
    walk.found.live = walk.found.live or walk.shared_mappings.hold(value)
    value = np.asarray(value)
    if value.dtype.hasobject:
        if value.size * PER_ENTRY > walk.left:
            walk.too_large()
            value = value.flat[:_SKIMMED_ENTRIES]
        _sequence(walk, value.ravel().tolist())
    elif walk.affords(value.nbytes * (1 if value.flags.forc else 10)):  # gaps cost a copy
        dense = value if value.flags.forc else value.copy()
        walk.hash.update(view_of(dense.ctypes.data, dense.nbytes))
    else:
        walk.tokens += [value.ctypes.data, value.flat[:: value.size // _LONG + 1].tobytes()]


def _buffer(walk: Walk, value: Any) -> None:
    if not _is_shared(walk, value):
        with memoryview(value) as view:
            if walk.affords(view.nbytes):
                walk.hash.update(view if view.c_contiguous else view.tobytes())


def _arrow(walk: Walk, value: Any) -> None:
    """Arrow never edits its data. But the data may be a view of a NumPy array, which the user can edit."""
    walk.constant(value)
    for column in value.itercolumns() if hasattr(value, "itercolumns") else [value]:
        for chunk in column.iterchunks() if hasattr(column, "iterchunks") else [column]:
            walk.left -= PER_OBJECT
            buffers = [buffer for buffer in chunk.buffers() if buffer is not None and buffer.is_mutable]
            if not buffers:  # a mapped file, which may have very many chunks
                break
            for buffer in buffers:
                if (extent := (buffer.address, buffer.size)) not in walk.arrow_buffers:  # slices share theirs
                    walk.arrow_buffers.add(extent)
                    if not walk.affords(buffer.size):
                        return
                    walk.hash.update(buffer)


def _is_shared(walk: Walk, value: Any) -> bool:
    """True if its bytes need not be read, since workers see the same ones."""
    sharing = kinds.sharing_of(value)
    if sharing is None:
        return False
    VISITS[sharing](walk, value)
    return walk.forks or sharing is Kind.CONSTANT or kinds.is_shared_ctype(value)


def _pickled(walk: Walk, value: Any) -> None:
    if walk.in_worker and kinds.is_known_handle(value):
        return walk.constant(value)
    if walk.left < 0 and not (walk.has_budget and isinstance(value, _CHEAP_TO_REDUCE)):
        return walk.too_large()
    if kinds.is_undecoded_image(value):  # pickling would decode it, and so change it
        return walk.opaque(value)
    if walk.is_own(type(value).__module__):  # its own `__getstate__` may leave out what a fork keeps
        _attributes(walk, value)
    else:
        walk.entries(value, definitions.added_attributes(walk, value))
    reducer = copyreg.dispatch_table.get(type(value))
    state = reducer(value) if reducer else value.__reduce_ex__(5)
    walk.add(type(value))
    walk.tokens.append(_compiled_settings(walk, value))
    if isinstance(state, str):
        return walk.add(state)
    for place, part in enumerate(state[1:5]):  # arguments, state, list items, dictionary items
        walk.add(list(part) if place >= 2 and part is not None else _without_cache(part))
    return None


def _compiled_settings(walk: Walk, value: Any) -> list[Any]:
    """The numbers and strings in the public properties of a library's compiled object. Its pickle may omit some."""
    settings = []
    for name in kinds.compiled_properties(type(value)):
        walk.left -= PER_OBJECT
        with contextlib.suppress(Exception):
            if type(setting := getattr(value, name)) in kinds.PRIMITIVES:
                settings.append(setting)
    return settings


class _ContainerPickler(pickle.Pickler):
    """Digests built-in data by itself, and hands every other object back to the walk."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk, 5)
        self._walk = walk

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if kinds.kind_of(type(value)) is Kind.TEXT:
            self._walk.charge(PER_OBJECT / 3)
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


def _has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() != 0 or tensor.numel() == 0


def slots_of(value: Any) -> list[tuple[str, Any]]:
    """The name and value of each slot that is set."""
    return [slot for base in type(value).__mro__ if "__slots__" in vars(base) for slot in _slots_from(base, value)]


def _slots_from(cls: type, value: Any) -> list[tuple[str, Any]]:
    entries = []
    for name, member in vars(cls).items():
        if isinstance(member, types.MemberDescriptorType):
            try:
                entries.append((name, member.__get__(value)))
            except AttributeError:
                continue
    return entries


VISITS: dict[Kind, Callable[[Walk, Any], None]] = {
    Kind.CONSTANT: Walk.constant,
    Kind.EXTENSIBLE: _extensible,
    Kind.LIVE: Walk.live,
    Kind.OPAQUE: Walk.opaque,
    Kind.GENERATOR: _generator,
    Kind.LOGGER: _logger,
    Kind.TEXT: _text,
    Kind.SEQUENCE: _sequence,
    Kind.MAPPING: _mapping,
    Kind.TENSOR: _tensor,
    Kind.ARRAY: _array,
    Kind.BUFFER: _buffer,
    Kind.ARROW: _arrow,
    Kind.FUNCTION: definitions.visit_function,
    Kind.WRAPPER: definitions.visit_wrapper,
    Kind.CLASS: definitions.visit_class,
    Kind.MODULE: definitions.visit_module,
    Kind.PICKLED: _pickled,
    Kind.ATTRIBUTES: _attributes,
}
