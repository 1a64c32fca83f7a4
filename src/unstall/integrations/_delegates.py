"""Serves one of torch's loaders through a *delegate*: an ``unstall.DataLoader`` with the same attributes."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from unstall import _torch
from unstall._config.arguments import AutoWorkers, given_prefetch_factor, read_workers
from unstall._doctor.recording.probes import SERVED_LOADER
from unstall._errors import warn_user
from unstall._inspect.kinds import NotInspected
from unstall._loader import DataLoader
from unstall.integrations._delegate_options import suitable_options

_HOLDER_ATTRIBUTE = "_unstall_shadow"  # pickled loaders hold this name
# Of the loaders that have had only one epoch, so many keep their workers. It is enough for training, validation and
# test.
_MAX_USED_ONCE = 3


class _DelegateHolder(NotInspected):
    """Holds the delegate of one of torch's loaders.

    The loader owns it, as an attribute. In a global table, a dataset that refers to its loader would never be freed.
    """

    def __init__(self, loader: object) -> None:
        self.owner = weakref.ref(loader)  # tells a shallow copy of the loader that this holder is not its own
        self.delegate: DataLoader[Any] | None = DataLoader.__new__(DataLoader)  # None after uninstall()
        # The loader's first iterator, until a second one shows that the loader is used again.
        self.only_iterator: weakref.ref[Any] | None = None
        self.has_begun = False
        self.logged_options: set[str] = set()  # those that the user has been told about
        _holders.add(self)

    def close_if_abandoned(self) -> None:
        """Stop the delegate's workers if the loader has had only one iterator, and that has been dropped."""
        only_iterator = self.only_iterator
        delegate = self.delegate
        if only_iterator is None or delegate is None:
            return
        if only_iterator() is None:
            self.only_iterator = None
            delegate.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a saved loader takes no workers with it


_holders: weakref.WeakSet[_DelegateHolder] = weakref.WeakSet()
_used_once: list[weakref.ref[_DelegateHolder]] = []  # the latest last


def delegate_of(loader: object) -> DataLoader[Any] | None:
    """The delegate that has served one of torch's loaders, if there is any."""
    holder = vars(loader).get(_HOLDER_ATTRIBUTE)
    if isinstance(holder, _DelegateHolder) and holder.owner() is loader:
        return holder.delegate
    return None


def prepare_delegate(loader: Any, options: Mapping[str, Any]) -> DataLoader[Any]:
    """Return the loader's delegate, which is made if need be, with the loader's attributes and suitable options."""
    if delegate_of(loader) is None:
        vars(loader)[_HOLDER_ATTRIBUTE] = _DelegateHolder(loader)
    holder = vars(loader)[_HOLDER_ATTRIBUTE]
    delegate: DataLoader[Any] = holder.delegate
    vars(delegate)[SERVED_LOADER] = holder.owner
    _copy_attributes(loader, delegate, options, suitable_options(loader, options, holder.logged_options))
    return delegate


def begin_delegated_epoch(loader: Any, options: Mapping[str, Any], is_inside_iter: bool) -> Any:
    """Return an iterator of the loader's delegate.

    `is_inside_iter` says that torch's ``__iter__`` asks, and not code that calls ``_get_iterator()`` directly.
    """
    delegate = prepare_delegate(loader, options)
    holder = vars(loader)[_HOLDER_ATTRIBUTE]
    is_new = not holder.has_begun
    holder.has_begun = True
    holder.only_iterator = None
    if is_new and delegate.steps_per_epoch is not None and not torch.is_grad_enabled():
        warn_user(
            "install(steps_per_epoch=...) also applies to this loader, which runs without gradients. "
            f"If it is for evaluation, that now covers {delegate.steps_per_epoch} batches, and not the whole dataset."
        )
    iterator = iter(delegate) if is_inside_iter else delegate._get_iterator()
    if is_new and loader.num_workers and not loader.persistent_workers:
        holder.only_iterator = weakref.ref(iterator)
        _limit_loaders_used_once(holder)
    return iterator


def drop_delegates() -> None:
    """Take its delegate from every loader. The workers end once no iterator needs them."""
    for holder in list(_holders):
        holder.delegate = None


def _copy_attributes(
    loader: Any, delegate: DataLoader[Any], all_options: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """`options` are those of `all_options` that suit the loader."""
    stored = vars(delegate)
    # Only torch's own attributes: a subclass's `device` or `mode` is not the option of that name.
    names = [name for name in _torch.loader_attributes() if name != "prefetch_factor" and hasattr(loader, name)]
    attributes = {name: getattr(loader, name) for name in names}
    attributes["prefetch_factor"] = given_prefetch_factor(loader)
    # torch's default, False, cannot be told from a choice, and is read as no choice.
    attributes["persistent_workers"] = loader.persistent_workers or None
    # torch's loader has no state_dict. So no state is taken, unless the user wants dead workers replaced from one.
    attributes["_has_state"] = "resume" in options or "snapshot_every_n_steps" in options
    attributes |= options
    if "num_workers" in options:
        is_auto_already = type(stored.get("num_workers")) is AutoWorkers
        attributes["num_workers"] = stored["num_workers"] if is_auto_already else read_workers("auto")
    for name in all_options.keys() - attributes.keys():
        stored.pop(name, None)
    stored.update(attributes)


def _limit_loaders_used_once(newest: _DelegateHolder) -> None:
    """Note a loader's first epoch, and stop the workers of older loaders that had only one, as torch would have.

    Code that was written for torch may keep such loaders for ever: ``transformers.Trainer`` does, one per evaluation.
    """
    holders = []
    for reference in _used_once:
        holder = reference()
        if holder is not None and holder.only_iterator is not None:
            holders.append(holder)
    holders.append(newest)
    for holder in holders[:-_MAX_USED_ONCE]:
        holder.close_if_abandoned()
    _used_once[:] = map(weakref.ref, holders)
