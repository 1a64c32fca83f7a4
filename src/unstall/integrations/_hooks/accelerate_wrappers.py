"""Accelerate's two wrappers, with the user's own kind of loader inside in place of a stock one.

Accelerate builds a wrapper in ``prepare``, and another in ``skip_first_batches``, which scripts import by name. Both
pass on the loader's ``timeout``, so that value carries the loader along. Other loaders are prepared as before.

``tests/integration/test_accelerate.py`` pins each private name of Accelerate that is used here.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import accelerator, data_loader

from unstall._iterator.checkpointing import LazyState

_ITERATION = "accelerate_iteration"


class _Carrier(float):
    loader: Any
    prepared: bool  # the loader is a wrapper's already, so this is skip_first_batches


def _carry(loader: Any, prepared: bool) -> _Carrier:
    timeout = _Carrier(loader.timeout)
    timeout.loader, timeout.prepared = loader, prepared
    return timeout


class _KeepsLoader:
    """Comes before one of Accelerate's wrappers, in the bases of each class below."""

    base_dataloader: Any
    skip_batches: int
    iteration: int
    end_of_dataloader: bool

    def __init__(self, *args: Any, use_stateful_dataloader: bool = False, **kwargs: Any) -> None:
        carrier: _Carrier = kwargs["timeout"]
        loader = carrier.loader
        super().__init__(*args, **kwargs)
        self.use_stateful_dataloader = use_stateful_dataloader  # not sooner, or torchdata's loader would be started
        stock = self.base_dataloader
        if carrier.prepared and loader.steps_per_epoch is not None:
            # There is one stream, which later epochs go on with. A skipping sampler would cut each of its wraps.
            for sampler in (stock.sampler, stock.batch_sampler):
                if isinstance(sampler, data_loader.SkipBatchSampler):
                    self.skip_batches = sampler.skip_batches
            self.base_dataloader = loader
        else:
            self.base_dataloader = _with_sampling_of(stock, loader)
        if loader.device is not None:
            self.device = torch.device(loader.device)
        self.timeout = _carry(self.base_dataloader, prepared=True)
        self._ahead_of: tuple[LazyState, int] | None = None

    def __len__(self) -> int:
        length: int = super().__len__()  # type: ignore[misc]
        return length if self.base_dataloader.steps_per_epoch is None else max(length - self.skip_batches, 0)

    def state_dict(self) -> dict[str, Any]:
        """Accelerate reads one batch ahead, so in mid-epoch this is the state from before that."""
        state, iteration = self._ahead_of or self._state_now()
        return {**state(), _ITERATION: iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.base_dataloader.load_state_dict(state)
        self.iteration, self._ahead_of = state.get(_ITERATION, self.iteration), None

    def set_sampler(self, sampler: Any) -> None:
        # It would make this at its first pass, and a state saved after that would not fit a fresh loader.
        if isinstance(sampler, data_loader.SeedableRandomSampler) and sampler.generator is None:
            sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(sampler.initial_seed)
        super().set_sampler(sampler)  # type: ignore[misc]

    def begin(self) -> None:
        super().begin()  # type: ignore[misc]
        if self.base_dataloader.steps_per_epoch is not None:
            self.remainder = -1  # or gather_for_metrics would cut the last batch, as if the dataset ended there

    def end(self) -> None:
        self._ahead_of = None
        super().end()  # type: ignore[misc]

    def _update_state_dict(self) -> None:
        self._ahead_of = self._state_now(self.end_of_dataloader)

    def _state_now(self, is_last: bool = False) -> tuple[LazyState, int]:
        """With the number that Accelerate will give to ``set_epoch``, which it does not save itself."""
        return self.base_dataloader._state_for_later(), self.iteration + is_last

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)


class _PreparedShard(_KeepsLoader, data_loader.DataLoaderShard):  # type: ignore[misc]
    """Each process loads its own share."""


class _PreparedDispatcher(_KeepsLoader, data_loader.DataLoaderDispatcher):  # type: ignore[misc]
    """The first process loads for all."""

    def _fetch_batches(self, iterator: Any) -> Any:
        before = self._state_now()  # Accelerate would keep the state from before the last process's batch
        fetched = super()._fetch_batches(iterator)
        self._ahead_of = before
        return fetched


def _with_sampling_of(stock: Any, loader: Any) -> Any:
    """A copy of `loader`, so with its class and all of its options, that has what Accelerate gave to `stock`."""
    result = copy.copy(loader)
    # These three reached `stock` as mere numbers, without the marks of "auto" and of defaults, or with a carrier.
    own = {name: vars(loader)[name] for name in ("num_workers", "prefetch_factor", "timeout")}
    vars(result).update(vars(stock), **own)
    return result


@functools.cache
def enable(loader_class: type[Any]) -> None:
    kinds = {data_loader.DataLoaderShard: _PreparedShard, data_loader.DataLoaderDispatcher: _PreparedDispatcher}
    prepare = accelerator.prepare_data_loader

    def new(kind: type, *args: Any, timeout: Any = None, **kwargs: Any) -> Any:
        return object.__new__(kinds.get(kind, kind) if isinstance(timeout, _Carrier) else kind)

    @functools.wraps(prepare)
    def prepare_data_loader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(type(dataloader), loader_class):  # a wrapper passes for the loader inside it
            return prepare(dataloader, *args, **kwargs)
        carrying = copy.copy(dataloader)
        vars(carrying)["timeout"] = _carry(dataloader, prepared=False)
        prepared = prepare(carrying, *args, **kwargs)
        if dataloader._iterators().checkpointer.loaded is not None:
            prepared.load_state_dict(dataloader.state_dict())
        return prepared

    data_loader.DataLoaderAdapter.__new__ = staticmethod(new)
    accelerator.prepare_data_loader = prepare_data_loader
