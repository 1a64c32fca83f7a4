"""Every use of a private name of Lightning, which this module does not import. ``tests/test_lightning.py`` pins it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils import data

from unstall._imports import when_imported
from unstall._resume.fit import without_position
from unstall._resume.format import seal, unseal

_Class = TypeVar("_Class", bound=type[Any])
_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


class _Assignments:
    """The assignments that Lightning repeats on a loader that it has rebuilt. It appends its own to a copy."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __get__(self, loader: Any, kind: type | None = None) -> list[tuple[tuple[str, Any], Callable[..., None]]]:
        given = {} if loader is None else vars(loader)
        return [((name, given[name]), object.__setattr__) for name in self._names if name in given]


def survives_lightning(kind: _Class) -> _Class:
    """Makes Lightning keep all options of this class of loader, and restore its state at the end of an epoch too."""
    for module in _FIT_LOOPS:
        when_imported(module, functools.partial(_patch_fit_loop, module, kind))
    # For a subclass that takes **kwargs, Lightning goes by torch's parameters and defaults.
    stock = inspect.signature(data.DataLoader.__init__).parameters
    ours = inspect.signature(kind.__init__).parameters
    names = [name for name in ours if name not in stock or stock[name].default != ours[name].default]
    setattr(kind, "__pl_attrs_record", _Assignments(names))
    return kind


def _patch_fit_loop(module: str, kind: type[Any]) -> None:
    loop_class: Any = getattr(sys.modules[module], "_FitLoop", None)
    original = getattr(loop_class, "_load_combined_loader_states", None)
    if original is None:  # before version 2.2, Lightning saves no loader
        return

    @functools.wraps(original)
    def load_states(loop: Any) -> None:
        if loop._combined_loader_states_to_load and loop._combined_loader is not None:
            _load_between_epochs(loop, kind)
        original(loop)

    loop_class._load_combined_loader_states = load_states


def _load_between_epochs(loop: Any, kind: type[Any]) -> None:
    """Between epochs Lightning mostly loads no state, so a stream or a generator would begin all over again.

    Where it does load one, a pass that a batch limit had cut short would go on as if it were the next epoch.
    """
    states = loop._combined_loader_states_to_load
    loaders = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    if len(loaders) != len(states) or (loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch):
        return
    if not loop.restarting and loop.trainer.reload_dataloaders_every_n_epochs:
        return  # the unbroken run makes new loaders too
    for place, (loader, state) in enumerate(zip(loaders, states, strict=True)):
        if not isinstance(loader, kind):
            continue
        try:
            saved = unseal(state)
        except ValueError:  # it is another loader's, and is ignored or refused as it would be without us
            continue
        states[place] = seal(without_position(saved) if loader.steps_per_epoch is None else saved._replace(steps=0))
        if not loop.restarting:
            loader.load_state_dict(states[place])
    if not loop.restarting:
        loop._combined_loader_states_to_load = []
