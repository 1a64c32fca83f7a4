"""How ordinary objects, compiled objects, generators and loggers enter the digest."""

import contextlib
import copyreg
import functools
import types
from typing import Any

import torch
from torch.utils.data import Dataset

from unstall._inspect import kinds
from unstall._inspect.children import attributes_of, slots_of
from unstall._inspect.ownership import is_user_module
from unstall._inspect.visits.libraries import added_attributes
from unstall._inspect.walk import PER_OBJECT, Walk
from unstall._rng.generators import is_global_generator
from unstall._util.package import package_of

# These are read even past the budget, since that is cheap and they often hold a transform.
_CHEAP_TO_REDUCE = (functools.partial, types.SimpleNamespace)
_SAMPLED_TOKENS = 256
# These define datasets, but are nobody's own project. Reading their code would take tenths of a second.
_DATASET_LIBRARIES = frozenset({"datasets", "litdata", "monai", "timm", "transformers", "webdataset"})


def visit_attributes(walk: Walk, value: Any) -> None:
    """Add an object's class, attributes and slots."""
    cls = type(value)
    if walk.in_worker and kinds.is_known_handle(value):
        walk.add_by_identity(value)
        return
    if Dataset in cls.__mro__:  # users install their own projects too, and from an index
        modules = [base.__module__ for base in cls.__mro__ if Dataset in base.__mro__]
        packages = {package_of(name) for name in modules if not name.startswith("torch")}
        walk.user_code.dataset_packages |= packages - _DATASET_LIBRARIES
    walk.add(cls)
    attributes = list(attributes_of(value).items())
    if package_of(cls.__module__) == "pandas":
        attributes = list(_without_pandas_cache(dict(attributes)).items())
    walk.add_entries(value, attributes + slots_of(value))


def visit_extensible(walk: Walk, value: Any) -> None:
    """Add a file or an enum's member by its identity, and by its attributes too if its class is the user's."""
    walk.add_by_identity(value)
    if walk.user_code.includes(type(value).__module__):
        visit_attributes(walk, value)


def visit_generator(walk: Walk, generator: Any) -> None:
    """List a stored generator. Its state is left out of the digest, since workers seed it for each sample."""
    is_on_cpu = not issubclass(type(generator), torch.Generator) or generator.device.type == "cpu"
    if is_on_cpu and not is_global_generator(generator):
        walk.fingerprint.generators.append(generator)
    if is_user_module(type(generator).__module__):
        walk.add(type(generator))
        # `gauss_next` is part of the state of a `random.Random`.
        attributes = [(name, value) for name, value in attributes_of(generator).items() if name != "gauss_next"]
        walk.add_entries(generator, attributes)


def visit_logger(walk: Walk, logger: Any) -> None:
    """Add a logger by its identity and its level."""
    walk.add_by_identity(logger)
    walk.tokens.append(int(logger.getEffectiveLevel()))


def visit_text(walk: Walk, value: Any) -> None:
    """Add a path, a range or the like by its repr."""
    walk.tokens.append(repr(value))


def visit_tokenizer(walk: Walk, tokenizer: Any) -> None:
    """Add a compiled tokenizer by its settings and a part of its vocabulary. Pickling a large one takes half a second.

    A worker leaves out padding and truncation, which transformers sets anew for each call.
    """
    walk.add_by_identity(tokenizer)
    walk.add_entries(tokenizer, added_attributes(walk, tokenizer))
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    walk.tokens += [size, repr(tokenizer.get_added_tokens_decoder())]
    if walk.in_worker:
        return
    walk.tokens += map(tokenizer.id_to_token, range(0, size, size // _SAMPLED_TOKENS + 1))
    walk.tokens += [repr(tokenizer.padding), repr(tokenizer.truncation), tokenizer.encode_special_tokens]
    walk.tokens.append(_compiled_settings(walk, tokenizer.model))
    for step in (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor, tokenizer.decoder):
        walk.add(None if step is None else step.__getstate__())


def visit_pickled(walk: Walk, value: Any) -> None:
    """Add an object that has state outside its attributes, by what it would give to pickle."""
    if walk.in_worker and kinds.is_known_handle(value):
        walk.add_by_identity(value)
        return
    if walk.budget_left < 0:
        is_read_anyway = walk.has_budget and isinstance(value, _CHEAP_TO_REDUCE)
        if not is_read_anyway:
            walk.note_too_large()
            return
    if kinds.is_undecoded_image(value):  # pickling would decode it, and so change it
        walk.add_opaque(value)
        return

    if walk.user_code.includes(type(value).__module__):  # its own `__getstate__` may leave out what a fork keeps
        visit_attributes(walk, value)
    else:
        walk.add_entries(value, added_attributes(walk, value))
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    walk.add(type(value))
    walk.tokens.append(_compiled_settings(walk, value))
    _add_reduced(walk, reduced)


def _add_reduced(walk: Walk, reduced: Any) -> None:
    """Add the result of ``__reduce_ex__``, other than the function that would rebuild the object."""
    if isinstance(reduced, str):  # the name of a global
        walk.add(reduced)
        return
    for arguments_or_state in reduced[1:3]:
        walk.add(_without_pandas_cache(arguments_or_state))
    for item_iterator in reduced[3:5]:  # of a list's items, and of a dict's
        if item_iterator is None:
            walk.add(None)
        else:
            walk.add(list(item_iterator))


def _compiled_settings(walk: Walk, value: Any) -> list[Any]:
    """The numbers and strings in the public properties of a library's compiled object. Its pickle may omit some."""
    settings = []
    for name in kinds.compiled_properties(type(value)):
        walk.budget_left -= PER_OBJECT
        with contextlib.suppress(Exception):
            setting = getattr(value, name)
            if type(setting) in kinds.PRIMITIVES:
                settings.append(setting)
    return settings


def _without_pandas_cache(state: Any) -> Any:
    """pandas pickles the ``_cache`` that reading a column fills, which would make each read look like a change."""
    if type(state) is dict and "_cache" in state:
        return {key: value for key, value in state.items() if key != "_cache"}
    if type(state) is tuple and state and type(state[-1]) is dict:
        return (*state[:-1], _without_pandas_cache(state[-1]))
    return state
