"""``unstall.report``, which finds the loader of unstall's behind whatever a library has built."""

from typing import TYPE_CHECKING, Any

from torch.utils import data

from unstall._loader import DataLoader
from unstall._util.package import public
from unstall.integrations._delegates import delegate_of, prepare_delegate
from unstall.integrations._install import is_installed
from unstall.integrations._torch_loaders import LEFT_TO_TORCH, name_loader

if TYPE_CHECKING:
    from unstall._doctor.report import Report

_MAX_WRAPPERS = 3
_MAX_LIST_LENGTH = 64  # a longer list in a wrapper is data


@public
def report(loader: Any) -> "Report":
    """Report how much of its time training has waited for a loader, and why.

    Args:
        loader: An `unstall.DataLoader`, the result of `prefetch`, one of torch's loaders under `install`, or a
            library's wrapper around one of these.
    """
    from unstall._prefetch.wrapper import Prefetcher

    found = _loaders_in(loader, (data.DataLoader, Prefetcher))
    if not found:
        raise TypeError(f"unstall.report needs a DataLoader or a wrapper of one, but got a {type(loader).__name__}.")
    if len(found) > 1:
        raise ValueError(f"This {type(loader).__name__} holds {len(found)} loaders. Give unstall.report one of them.")
    (loader,) = found
    if isinstance(loader, DataLoader | Prefetcher):
        return loader.report()
    return _delegate_for(loader).report()


def _loaders_in(root: Any, classes: tuple[type, ...]) -> list[Any]:
    """Return the loaders that lie nearest to `root`, which may be one itself."""
    level = [root]
    for _ in range(1 + _MAX_WRAPPERS):
        found = {id(value): value for value in map(_beneath_accelerate, level) if issubclass(type(value), classes)}
        if found:
            return list(found.values())
        level = [member for value in level for member in _members_of(value)]
    return []


def _beneath_accelerate(value: Any) -> Any:
    """Accelerate's wrappers are loaders by class, but only the one inside is iterated."""
    return getattr(value, "__dict__", {}).get("base_dataloader", value)


def _members_of(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
        return list(members) if len(value) <= _MAX_LIST_LENGTH else []
    if not hasattr(type(value), "__iter__"):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _delegate_for(loader: Any) -> DataLoader[Any]:
    delegate = delegate_of(loader)
    if delegate is not None:
        return delegate
    reason = LEFT_TO_TORCH.reason_for(loader) if is_installed() else "unstall.install() is not in force"
    if reason is not None:
        raise ValueError(
            f"Nothing is recorded of {name_loader(loader)}, since {reason}. `unstall doctor` reports on any loader."
        )
    return prepare_delegate(loader, {})
