"""Makes Lightning keep a loader's options when it rebuilds it, and resume it at the right batch.

Every use of a private name of Lightning is in this module, which does not import Lightning.
``tests/integration/test_lightning.py`` and ``tests/integration/test_stall_monitor.py`` pin each.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils import data

from unstall._config.arguments import read_settings
from unstall._iterator.checkpointing import LazyState
from unstall._iterator.compatibility import shape_of, without_position
from unstall._iterator.state_format import SavedState, decode_state, encode_state
from unstall._sampling.distributed import batches_in_rest
from unstall._startup.imports import when_imported
from unstall._util.lengths import length_of
from unstall.integrations._hooks.rank_states import RankStates

_Class = TypeVar("_Class", bound=type[Any])

FIT_LOOP_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
# Where a CombinedLoader keeps its `_TrainingLoaders`. In a global table, a dataset that refers to its trainer would
# never be freed.
_LOADERS_ATTRIBUTE = "_unstall_loaders"

# The names under which Lightning tells its profiler of an epoch's loop, and of each ``next()`` in it.
# No hook brackets the fetch alone: validation, logging and checkpoints also lie between two batches.
EPOCH_ACTION = "run_training_epoch"
FETCH_ACTION = "[_TrainingEpochLoop].train_dataloader_next"


class _AssignmentRecord:
    """A descriptor on the class of loader, for the list of assignments that Lightning repeats on a rebuilt loader.

    Each read gives a new list, with an assignment for each of these attributes. Lightning appends its own to that.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __get__(self, loader: Any, owner: type | None = None) -> list[tuple[tuple[str, Any], Callable[..., None]]]:
        if loader is None:
            return []
        stored = vars(loader)
        return [((name, stored[name]), object.__setattr__) for name in self._names if name in stored]


def survives_lightning(loader_class: _Class) -> _Class:
    """A class decorator. It makes Lightning keep all options of such a loader, and resume it at the right batch."""
    for module_name in FIT_LOOP_MODULES:
        when_imported(module_name, functools.partial(_patch_fit_loop, module_name, loader_class))
    setattr(loader_class, "__pl_attrs_record", _AssignmentRecord(_parameters_unlike_torchs(loader_class)))
    return loader_class


def _parameters_unlike_torchs(loader_class: type[Any]) -> list[str]:
    """The constructor's parameters that torch's lacks, or has with another default.

    Lightning would lose these for a subclass that takes ``**kwargs``, where it goes by torch's parameters and defaults.
    """
    torchs = inspect.signature(data.DataLoader.__init__).parameters
    ours = inspect.signature(loader_class.__init__).parameters
    return [name for name in ours if name not in torchs or torchs[name].default != ours[name].default]


def _patch_fit_loop(module_name: str, loader_class: type[Any]) -> None:
    """Give a `_TrainingLoaders` to each set of training loaders that has one of this class."""
    module = sys.modules[module_name]
    loop_class: Any = getattr(module, "_FitLoop", None)
    if not hasattr(loop_class, "_load_combined_loader_states"):  # before version 2.2, Lightning saves no loader
        return
    load_states = loop_class._load_combined_loader_states

    # Lightning calls this for each new set of training loaders, just before it iterates over them.
    @functools.wraps(load_states)
    def load_and_track(loop: Any) -> None:
        combined = loop._combined_loader
        if combined is not None and any(isinstance(loader, loader_class) for loader in combined.flattened):
            vars(combined)[_LOADERS_ATTRIBUTE] = _TrainingLoaders(loop, loader_class, load_states)
        else:
            load_states(loop)

    loop_class._load_combined_loader_states = load_and_track
    _redirect(module.CombinedLoader, "__iter__", _TrainingLoaders.on_iter)
    _redirect(module.CombinedLoader, "__next__", _TrainingLoaders.on_next)
    _redirect(module.CombinedLoader, "_state_dicts", _TrainingLoaders.on_save)


def _redirect(combined_class: type, name: str, handler: Callable[..., Any]) -> None:
    """Send a method of CombinedLoader to a method of its `_TrainingLoaders`, where it has one."""
    original = getattr(combined_class, name)

    @functools.wraps(original)
    def redirected(combined: Any) -> Any:
        loaders = vars(combined).get(_LOADERS_ATTRIBUTE)
        if loaders is None:
            return original(combined)
        return handler(loaders, combined, original)

    setattr(combined_class, name, redirected)


class _TrainingLoaders:
    """Keeps the loaders' states in a checkpoint in step with Lightning's own count of batches.

    Lightning resumes with the first batch that it had not trained on. A loader may have delivered that one already:
    an exception or a signal can come in mid-step, and a loader with no length is read one batch ahead.

    Lightning's CombinedLoader owns this, and so it lasts until the training loaders are made anew. A loader is known
    here by the index of its state in the checkpoint, and a batch by its number in the whole run.
    """

    def __init__(self, loop: Any, loader_class: type[Any], load_states: Callable[[Any], None]) -> None:
        """Adjust the states that the loop has from a checkpoint, if any, and have `load_states` load them."""
        self._progress = loop.epoch_loop.batch_progress
        stateful = [loader for loader in loop._combined_loader.flattened if _is_stateful(loader)]
        self._loaders = {index: loader for index, loader in enumerate(stateful) if isinstance(loader, loader_class)}
        # A training_step that takes the iterator fetches as many batches as it likes, so they cannot be counted.
        step_parameters = inspect.signature(loop.trainer.lightning_module.training_step).parameters
        self._counts_batches = "dataloader_iter" not in step_parameters
        # For each batch that is fetched and not yet trained on: the loaders' states from before it.
        self._states_before: dict[int, dict[int, LazyState]] = {}
        self._rank_states = RankStates()
        self._resumed_at = self._progress.total.processed
        self._next_batch = self._resumed_at
        # These two describe the checkpoint, until training has moved on from it.
        self._loaded_states: dict[int, dict[str, Any]] = {}
        self._trained_in_epoch = 0
        states = loop._combined_loader_states_to_load
        if len(states) == len(stateful):
            self._adjust_states(loop, states)
        load_states(loop)
        if len(loop._combined_loader.flattened) == 1 and self._loaded_states and loop.restarting:
            self._recount_epoch(loop.trainer, self._loaders[0], decode_state(self._loaded_states[0]))

    def _recount_epoch(self, trainer: Any, loader: Any, saved: SavedState) -> None:
        """Move Lightning's count of the epoch's batches, if other ranks or another batch size have changed its length.

        It would otherwise end the epoch too soon, or go on counting in the next one.
        """
        length = length_of(loader)
        settings = read_settings(loader, loader._index_sampler)
        position = loader._iterators().checkpointer.loaded.position
        is_redealt = position is not None and position.dealt > 0
        if (
            length is None
            or loader.steps_per_epoch is not None
            or (saved.shape == shape_of(settings) and not is_redealt)
        ):
            return
        in_epoch = self._progress.current
        limit = trainer.limit_train_batches
        if position is None and in_epoch.processed:
            left = 0
            self._progress.is_last_batch = True
        elif is_redealt and limit >= (length if isinstance(limit, int) else 1.0):
            left = batches_in_rest(settings, position.dealt) - position.delivered
        else:
            return
        shift = length - left - in_epoch.processed
        for count in ("ready", "started", "processed", "completed"):
            setattr(in_epoch, count, getattr(in_epoch, count) + shift)

    def _adjust_states(self, loop: Any, states: list[Any]) -> None:
        """Change a checkpoint's states in place, to stand where Lightning will go on."""
        if not loop.restarting and loop.trainer.reload_dataloaders_every_n_epochs:
            return  # the unbroken run makes new loaders too
        in_epoch = self._progress.current
        epoch_is_done = self._progress.is_last_batch and in_epoch.processed == in_epoch.ready
        resumes_mid_epoch = loop.restarting and not epoch_is_done
        self._trained_in_epoch = in_epoch.processed if resumes_mid_epoch else 0
        for index, loader in self._loaders.items():
            settings = read_settings(loader, loader._index_sampler)
            try:
                saved = decode_state(states[index], settings.topology.rank)
            except ValueError:  # it is another loader's, and is ignored or refused as it would be without this hook
                continue
            if not resumes_mid_epoch:
                saved = _at_start_of_epoch(saved, loader)
            states[index] = encode_state(saved)
            self._loaded_states[index] = states[index]
        if not loop.restarting:
            # Between epochs Lightning mostly loads no state, so a stream or a generator would begin all over again.
            self._load_states()
            loop._combined_loader_states_to_load = []

    def _load_states(self) -> None:
        for index, state in self._loaded_states.items():
            self._loaders[index].load_state_dict(state)

    def on_iter(self, combined: Any, original: Callable[[Any], Any]) -> Any:
        """Stands for ``iter(combined)``."""
        trained = self._progress.total.processed
        if trained != self._resumed_at:
            self._loaded_states = {}
            self._trained_in_epoch = 0
        elif self._next_batch > trained:  # Lightning has read ahead after the resume, and throws that batch away
            self._load_states()
        self._states_before = {}
        self._next_batch = trained
        iterator = original(combined)
        if combined._mode == "max_size" and self._trained_in_epoch:
            self._keep_exhausted_loaders_empty(combined)
        return iterator

    def _keep_exhausted_loaders_empty(self, combined: Any) -> None:
        """Keep a shorter loader empty for the rest of the resumed epoch, where its own state would begin the next."""
        for position, loader in enumerate(combined.flattened):
            if not any(loader is ours for ours in self._loaders.values()):
                continue
            length = length_of(loader)
            if length is not None and length <= self._trained_in_epoch:
                combined._iterator.iterators[position] = iter(())

    def on_next(self, combined: Any, original: Callable[[Any], Any]) -> Any:
        """Stands for ``next(combined)``, and notes the loaders' states from before the batch."""
        last_trained = self._progress.total.processed - 1
        self._states_before.pop(last_trained, None)
        if self._counts_batches:
            self._states_before[self._next_batch] = {
                index: loader._lazy_state_dict() for index, loader in self._loaders.items()
            }
        try:
            batch = original(combined)
        except StopIteration:
            self._states_before.pop(self._next_batch, None)
            raise
        self._next_batch += 1
        return batch

    def on_save(self, combined: Any, original: Callable[[Any], list[Any]]) -> list[Any]:
        """Return the states for a checkpoint. unstall's are from before the first batch that is not yet trained on."""
        earlier_states = self._states_before.get(self._progress.total.processed, {})
        states = list(original(combined))
        for index in range(len(states)):
            if index in earlier_states:
                states[index] = earlier_states[index]()
        # Lightning saves on every rank, but writes only rank 0's states.
        merged = self._rank_states.merge({index: states[index] for index in self._loaders}, on_all_ranks=False)
        return [merged.get(index, state) for index, state in enumerate(states)]


def _at_start_of_epoch(saved: SavedState, loader: Any) -> SavedState:
    """Move a state on to the next epoch. Lightning stops at ``len()`` or at a batch limit, and never ends the pass."""
    if loader.steps_per_epoch is None:
        return without_position(saved)
    return saved._replace(steps=0)


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
