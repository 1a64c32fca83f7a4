"""Every use of a private name of Lightning, which this module does not import.

``tests/integration/test_lightning.py`` and ``tests/integration/test_stall_monitor.py`` pin each.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils import data

from unstall._iterator.checkpointing import LazyState
from unstall._iterator.compatibility import without_position
from unstall._iterator.state_format import decode_state, encode_state
from unstall._startup.imports import when_imported
from unstall._util.lengths import length_of

_Class = TypeVar("_Class", bound=type[Any])
_FOLLOWER = "_unstall_loaders"  # an attribute: in a table, a dataset that refers to its trainer would never die
_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
# The names under which Lightning tells its profiler of an epoch's loop, and of each ``next()`` in it.
# No hook brackets the fetch alone: validation, logging and checkpoints also lie between two batches.
EPOCH_ACTION, FETCH_ACTION = "run_training_epoch", "[_TrainingEpochLoop].train_dataloader_next"


class _Assignments:
    """The assignments that Lightning repeats on a loader that it has rebuilt. It appends its own to a copy."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __get__(self, loader: Any, kind: type | None = None) -> list[tuple[tuple[str, Any], Callable[..., None]]]:
        given = {} if loader is None else vars(loader)
        return [((name, given[name]), object.__setattr__) for name in self._names if name in given]


def survives_lightning(kind: _Class) -> _Class:
    """Makes Lightning keep all options of this class of loader, and resume it at the right batch."""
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
    if not hasattr(loop_class, "_load_combined_loader_states"):  # before version 2.2, Lightning saves no loader
        return
    load_states = loop_class._load_combined_loader_states

    @functools.wraps(load_states)
    def load_and_follow(loop: Any) -> None:
        """Lightning calls this for each new set of training loaders, just before it iterates over them."""
        combined = loop._combined_loader
        if combined is None or not any(isinstance(loader, kind) for loader in combined.flattened):
            load_states(loop)
        else:
            vars(combined)[_FOLLOWER] = _TrainingLoaders(loop, kind, load_states)

    loop_class._load_combined_loader_states = load_and_follow
    for name, method in (
        ("__iter__", _TrainingLoaders.begin),
        ("__next__", _TrainingLoaders.fetch),
        ("_state_dicts", _TrainingLoaders.save),
    ):
        _route(sys.modules[module].CombinedLoader, name, method)


def _route(combined_class: type, name: str, method: Callable[..., Any]) -> None:
    original = getattr(combined_class, name)

    @functools.wraps(original)
    def routed(combined: Any) -> Any:
        loaders = vars(combined).get(_FOLLOWER)
        return original(combined) if loaders is None else method(loaders, combined, original)

    setattr(combined_class, name, routed)


class _TrainingLoaders:
    """Keeps the states in a checkpoint in step with Lightning's own count of batches.

    Lightning resumes with the first batch that it had not trained on. The loader may have delivered that one already:
    an exception or a signal can come in mid-step, and a loader with no length is read one batch ahead.
    """

    def __init__(self, loop: Any, kind: type[Any], load_states: Callable[[Any], None]) -> None:
        self._progress = progress = loop.epoch_loop.batch_progress
        stateful = [one for one in loop._combined_loader.flattened if _is_stateful(one)]
        # By their places among the saved states.
        self._ours = {place: loader for place, loader in enumerate(stateful) if isinstance(loader, kind)}
        # A training_step that takes the iterator fetches as many batches as it likes.
        is_counted = "dataloader_iter" not in inspect.signature(loop.trainer.lightning_module.training_step).parameters
        self._followed = self._ours if is_counted else {}
        self._before: dict[int, dict[int, LazyState]] = {}  # each untrained batch, by its number in the run
        self._next = self._resumed_at = progress.total.processed
        self._loaded: dict[int, dict[str, Any]] = {}
        self._taken_in_epoch = 0
        states = loop._combined_loader_states_to_load
        if len(states) == len(stateful):
            self._resume(loop, states)
        load_states(loop)

    def _resume(self, loop: Any, states: list[Any]) -> None:
        """Between epochs Lightning mostly loads no state, so a stream or a generator would begin all over again."""
        if not loop.restarting and loop.trainer.reload_dataloaders_every_n_epochs:
            return  # the unbroken run makes new loaders too
        counts = self._progress.current
        goes_on = loop.restarting and not (self._progress.is_last_batch and counts.processed == counts.ready)
        self._taken_in_epoch = counts.processed if goes_on else 0
        for place, loader in self._ours.items():
            try:
                saved = decode_state(states[place])
            except ValueError:  # it is another loader's, and is ignored or refused as it would be without us
                continue
            # Lightning stops at len() or at a batch limit, and never finishes the pass.
            if not goes_on:
                saved = without_position(saved) if loader.steps_per_epoch is None else saved._replace(steps=0)
            states[place] = self._loaded[place] = encode_state(saved)
        if not loop.restarting:
            self._load()
            loop._combined_loader_states_to_load = []

    def _load(self) -> None:
        for place, state in self._loaded.items():
            self._ours[place].load_state_dict(state)

    def begin(self, combined: Any, original: Callable[[Any], Any]) -> Any:
        trained = self._progress.total.processed
        if trained != self._resumed_at:
            self._loaded, self._taken_in_epoch = {}, 0
        elif self._next > trained:  # it has read ahead after the resume, and now throws that batch away
            self._load()
        self._before, self._next = {}, trained
        result = original(combined)
        if combined._mode == "max_size" and self._taken_in_epoch:
            # A shorter loader stays empty for the rest of the epoch, where its own state would begin the next.
            for place, loader in enumerate(combined.flattened):
                length = length_of(loader) if any(loader is one for one in self._ours.values()) else None
                if length is not None and length <= self._taken_in_epoch:
                    combined._iterator.iterators[place] = iter(())
        return result

    def fetch(self, combined: Any, original: Callable[[Any], Any]) -> Any:
        self._before.pop(self._progress.total.processed - 1, None)
        if self._followed:
            self._before[self._next] = {place: loader._state_for_later() for place, loader in self._followed.items()}
        try:
            batch = original(combined)
        except StopIteration:
            self._before.pop(self._next, None)
            raise
        self._next += 1
        return batch

    def save(self, combined: Any, original: Callable[[Any], list[Any]]) -> list[Any]:
        earlier = self._before.get(self._progress.total.processed, {})
        return [earlier[place]() if place in earlier else state for place, state in enumerate(original(combined))]


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
