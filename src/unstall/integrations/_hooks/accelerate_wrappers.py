"""Accelerate's two wrappers, with the user's own class of loader inside in place of torch's.

Accelerate builds a wrapper in ``prepare``, and another in ``skip_first_batches``, which scripts import by name. Both
pass on the loader's ``timeout``, so that value carries the loader along. Other loaders are prepared as usual.

``tests/integration/test_accelerate.py`` pins each private name of Accelerate that is used here. A pickled wrapper
holds the names of these classes and of their attributes.
"""

import copy
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import accelerator, data_loader

from unstall._iterator.checkpointing import LazyState
from unstall._iterator.state_format import rank_key, rank_keys_in, with_rank_key
from unstall._system.topology import current_topology
from unstall.integrations._hooks.rank_states import RankStates

_ITERATION_KEY = "accelerate_iteration"  # in a wrapper's state dict

# A loader's state, and the number that Accelerate will give to ``set_epoch``, which it does not save itself.
_WrapperState = tuple[LazyState, int]


class _Carrier(float):
    """A value for ``timeout`` that takes a loader through Accelerate's code, to the wrapper that is being built."""

    loader: Any
    prepared: bool  # the loader is a wrapper's already, so the new wrapper is for skip_first_batches


def _carrier_of(loader: Any, prepared: bool) -> _Carrier:
    carrier = _Carrier(loader.timeout)
    carrier.loader = loader
    carrier.prepared = prepared
    return carrier


class _KeepsLoader:
    """A mixin for one of Accelerate's wrappers, which puts unstall's loader inside it and saves that loader's state.

    It comes first in the bases of each class below. Its methods override Accelerate's, apart from `_capture_state`.
    The wrapper belongs to whoever called ``prepare``.
    """

    # Accelerate's own attributes.
    base_dataloader: Any
    skip_batches: int
    iteration: int
    end_of_dataloader: bool

    def __init__(self, *args: Any, use_stateful_dataloader: bool = False, **kwargs: Any) -> None:
        carrier: _Carrier = kwargs["timeout"]
        loader = carrier.loader
        super().__init__(*args, **kwargs)
        self.use_stateful_dataloader = use_stateful_dataloader  # not sooner, or torchdata's loader would be started
        torch_loader = self.base_dataloader
        if carrier.prepared and loader.steps_per_epoch is not None:
            # Later epochs go on from this one, so both wrappers must share the loader. A skipping sampler would cut
            # each of its passes, so the wrapper skips the batches instead.
            for sampler in (torch_loader.sampler, torch_loader.batch_sampler):
                if isinstance(sampler, data_loader.SkipBatchSampler):
                    self.skip_batches = sampler.skip_batches
            self.base_dataloader = loader
        else:
            self.base_dataloader = _copy_with_sampling_of(loader, torch_loader)
        if loader.device is not None:
            self.device = torch.device(loader.device)
        self.timeout = _carrier_of(self.base_dataloader, prepared=True)
        # During an epoch: the state from before the batch that Accelerate has read ahead.
        self._ahead_of: _WrapperState | None = None

    def __len__(self) -> int:
        length: int = super().__len__()  # type: ignore[misc]
        if self.base_dataloader.steps_per_epoch is None:
            return length
        return max(length - self.skip_batches, 0)

    def state_dict(self) -> dict[str, Any]:
        """The state after the batches that the user has had, though Accelerate reads one batch further."""
        build_state, iteration = self._ahead_of or self._capture_state()
        return {**build_state(), _ITERATION_KEY: iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next epoch go on from a state, of a wrapper or of a bare loader."""
        self.base_dataloader.load_state_dict(state)
        self.iteration = state.get(_ITERATION_KEY, self.iteration)
        self._ahead_of = None

    def set_sampler(self, sampler: Any) -> None:
        # The sampler would make this generator at its first pass, and a state saved after that would not fit a fresh
        # loader.
        if isinstance(sampler, data_loader.SeedableRandomSampler) and sampler.generator is None:
            sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(sampler.initial_seed)
        super().set_sampler(sampler)  # type: ignore[misc]

    def begin(self) -> None:
        super().begin()  # type: ignore[misc]
        loader = self.base_dataloader
        is_unpadded = loader.uneven == "allow" and not getattr(loader.batch_sampler, "even_batches", True)
        if loader.steps_per_epoch is not None or is_unpadded:
            self.remainder = -1  # or gather_for_metrics would cut the last batch, as if it ended in padding

    def end(self) -> None:
        self._ahead_of = None
        super().end()  # type: ignore[misc]

    def _update_state_dict(self) -> None:
        """Accelerate calls this before it reads ahead, and again when it finds that the epoch has no more batches."""
        self._ahead_of = self._capture_state(epoch_is_over=self.end_of_dataloader)

    def _capture_state(self, epoch_is_over: bool = False) -> _WrapperState:
        build_state = self.base_dataloader._lazy_state_dict()
        if epoch_is_over:  # Accelerate has not yet counted it
            return build_state, self.iteration + 1
        return build_state, self.iteration

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)


class _PreparedShard(_KeepsLoader, data_loader.DataLoaderShard):  # type: ignore[misc]
    """The wrapper with which each process loads its own share of the batches."""


class _PreparedDispatcher(_KeepsLoader, data_loader.DataLoaderDispatcher):  # type: ignore[misc]
    """The wrapper with which the first process loads the batches of all."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.base_dataloader.uneven in ("stop", "repeat"):  # it ends all ranks together, and the others never ask
            self.base_dataloader.uneven = None

    def state_dict(self) -> dict[str, Any]:
        """Only the first process's state has the position, so no other may take its place in a checkpoint."""
        rank, world_size = current_topology(self.base_dataloader.process_group)
        state = super().state_dict()
        return with_rank_key(state, rank) if world_size > 1 and "content" in state else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rank, _ = current_topology(self.base_dataloader.process_group)
        is_stream = isinstance(self.base_dataloader.dataset, torch.utils.data.IterableDataset)
        if is_stream and self.state.process_index and rank_key(rank) not in state:  # it never reads the stream
            state = self.base_dataloader.state_dict() | {_ITERATION_KEY: state.get(_ITERATION_KEY, self.iteration)}
        super().load_state_dict(state)

    def _fetch_batches(self, iterator: Any) -> Any:
        state_before = self._capture_state()  # Accelerate would keep the state from before the last process's batch
        fetched = super()._fetch_batches(iterator)
        self._ahead_of = state_before
        return fetched


def _copy_with_sampling_of(loader: Any, torch_loader: Any) -> Any:
    """A copy of `loader`, so with its class and all of its options, that has what Accelerate gave to `torch_loader`."""
    result = copy.copy(loader)
    # These three reached `torch_loader` as mere numbers, which do not show "auto" or a default, or as a carrier.
    kept = {name: vars(loader)[name] for name in ("num_workers", "prefetch_factor", "timeout")}
    vars(result).update(vars(torch_loader), **kept)
    return result


def _with_all_ranks_states(wrappers: list[Any], rank_states: RankStates) -> list[Any]:
    """In ``save_state`` all ranks write a loader's state to one file. So each gets the states of all."""
    states = {
        number: wrapper.state_dict()
        for number, wrapper in enumerate(wrappers)
        if issubclass(type(wrapper), _KeepsLoader) and wrapper.use_stateful_dataloader
    }
    wrappers = list(wrappers)
    for number, state in rank_states.merge(states, on_all_ranks=True).items():
        if rank_keys_in(state):
            get_state: LazyState = functools.partial(dict, state)
            wrappers[number] = types.SimpleNamespace(dataset=None, use_stateful_dataloader=True, state_dict=get_state)
    return wrappers


@functools.cache
def enable(loader_class: type[Any]) -> None:
    """Patch Accelerate, so that it wraps loaders of this class in the wrappers above. Later calls do nothing."""
    subclass_of = {data_loader.DataLoaderShard: _PreparedShard, data_loader.DataLoaderDispatcher: _PreparedDispatcher}
    original_prepare = accelerator.prepare_data_loader

    def new_wrapper(wrapper_class: type, *args: Any, timeout: Any = None, **kwargs: Any) -> Any:
        if isinstance(timeout, _Carrier):
            wrapper_class = subclass_of.get(wrapper_class, wrapper_class)
        return object.__new__(wrapper_class)

    @functools.wraps(original_prepare)
    def prepare_data_loader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(type(dataloader), loader_class):  # with isinstance(), a wrapper passes for its loader
            return original_prepare(dataloader, *args, **kwargs)
        with_carrier = copy.copy(dataloader)
        vars(with_carrier)["timeout"] = _carrier_of(dataloader, prepared=False)
        if dataloader.uneven == "allow":
            kwargs["even_batches"] = False
        wrapper = original_prepare(with_carrier, *args, **kwargs)
        if dataloader._iterators().checkpointer.loaded is not None:  # a copy does not have the loaded state
            wrapper.load_state_dict(dataloader.state_dict())
        return wrapper

    original_save = accelerator.save_accelerator_state
    rank_states = RankStates()

    @functools.wraps(original_save)
    def save_accelerator_state(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original_save).bind(*args, **kwargs)
        arguments.arguments["dataloaders"] = _with_all_ranks_states(arguments.arguments["dataloaders"], rank_states)
        return original_save(*arguments.args, **arguments.kwargs)

    accelerator.save_accelerator_state = save_accelerator_state
    data_loader.DataLoaderAdapter.__new__ = staticmethod(new_wrapper)
    accelerator.prepare_data_loader = prepare_data_loader
