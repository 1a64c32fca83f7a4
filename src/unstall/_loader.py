"""torch's surface: the arguments, and the methods that users call."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils import data

from unstall import _torch
from unstall._config.arguments import (
    AutoWorkers,
    PrefetchFactor,
    check_additions,
    check_for_iteration,
    read_attributes,
    read_settings,
    read_workers,
)
from unstall._config.settings import OnError, Settings
from unstall._iterator.bad_samples import BadSample
from unstall._iterator.checkpointing import LazyState
from unstall._iterator.iterator import IteratorFactory
from unstall._util.package import public
from unstall.integrations._hooks.accelerate import survives_accelerate
from unstall.integrations._hooks.lightning import survives_lightning

if TYPE_CHECKING:
    from unstall._doctor.report import Report

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader", bound="DataLoader[Any]")
_STATE = "_unstall_iterators"


@public
@survives_accelerate
@survives_lightning
class DataLoader(data.DataLoader[_T_co]):
    """A ``torch.utils.data.DataLoader`` whose workers stay, share each batch, and load on into the next epoch.

    It takes all of torch's arguments, and gives torch's batches in torch's order.

    >>> loader = DataLoader(range(6), batch_size=4, num_workers=2)
    >>> list(loader)
    [tensor([0, 1, 2, 3]), tensor([4, 5])]

    Args:
        num_workers: ``"auto"`` adds workers while training waits for them and more of them help.
        persistent_workers: ``None`` keeps the workers for as long as the dataset is verified unchanged.
            ``True`` keeps them with their own state. ``False`` starts new ones for each epoch.
        prefetch_factor: If given, no more than this many batches for each worker are loaded ahead.
        device: Batches arrive on this device.
        steps_per_epoch: Makes an epoch the next so many batches of an endless, reshuffled stream.
        mode: ``"shared"`` seeds each sample by itself, so that batches are the same for any number of workers.
            ``"torch"`` gives torch's stream of random augmentations, bit for bit, at torch's pace.
        threads_per_worker: So many ``__getitem__`` calls run at once in each worker, or else in the trainer.
        max_buffer_bytes: A bound on the batches that are loaded but not yet delivered; one is always admitted.
            ``None`` picks an eighth of the free memory.
        on_error: ``"skip"`` leaves out a sample that raises, and ``"replace"`` loads another in its place.
        max_errors: How many bad samples an epoch may have. ``None`` is 1%, rounded up, and at most 100.
        backend: ``"ray"`` runs the workers as actors on a Ray cluster.
        ray_options: The resources and placement of each actor, as for Ray's ``Actor.options``.
    """

    # The defaults stand here too, for a loader that was made from a stock one's attributes.
    device: torch.device | str | int | None = None
    steps_per_epoch: int | None = None
    mode: Literal["shared", "torch"] = "shared"
    threads_per_worker: int = 1
    max_buffer_bytes: int | None = None
    on_error: OnError = "raise"
    max_errors: int | None = None
    backend: Literal["local", "ray"] = "local"
    ray_options: Mapping[str, Any] | None = None

    prefetch_factor = PrefetchFactor()

    def __init__(
        self,
        dataset: data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        steps_per_epoch: int | None = None,
        mode: Literal["shared", "torch"] = "shared",
        threads_per_worker: int = 1,
        max_buffer_bytes: int | None = None,
        on_error: OnError = "raise",
        max_errors: int | None = None,
        backend: Literal["local", "ray"] = "local",
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.device = device
        self.steps_per_epoch = steps_per_epoch
        self.mode = mode
        self.max_buffer_bytes = max_buffer_bytes
        self.threads_per_worker = threads_per_worker
        self.on_error = on_error
        self.max_errors = max_errors
        self.backend = backend
        self.ray_options = ray_options
        workers = read_workers(num_workers)
        check_additions(self, dataset, workers)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,  # type: ignore[arg-type]
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        PrefetchFactor.mark_default(self, prefetch_factor)

    @property
    def num_workers(self) -> int:
        """With ``"auto"``, how many there are now. It is stored under its own name, where Lightning looks for it."""
        stored = vars(self)
        if type(stored["num_workers"]) is not AutoWorkers:
            return stored["num_workers"]  # type: ignore[no-any-return]
        autoscaler = self._iterators().state.worker_manager.autoscaler
        if autoscaler is not None and autoscaler.workers != stored["num_workers"]:
            stored["num_workers"] = AutoWorkers(autoscaler.workers)
        return int(stored["num_workers"])  # a default torch.load would refuse the subclass

    @num_workers.setter
    def num_workers(self, value: int | Literal["auto"]) -> None:
        vars(self)["num_workers"] = read_workers(value)

    @property
    def bad_samples(self) -> list[BadSample]:
        """The index and the error of each sample that was skipped or replaced since the latest ``iter()``."""
        bad_sample_log = self._iterators().bad_sample_log
        return [] if bad_sample_log is None else list(bad_sample_log.samples)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, after the batches that it has delivered. Cheap enough to call at every step."""
        return self._mark()()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next ``iter()`` go on from where `state_dict` was called.

        Raises:
            ValueError: The state is foreign, damaged or newer, or its pass cannot go on here. Nothing has changed.
        """
        iterators = self._iterators()
        iterators.checkpointer.load(state, self._current_settings(iterators))

    def refresh(self) -> None:
        """Drop what was loaded ahead, and give the workers the dataset as it is now.

        Call it after a change that the loader cannot see, such as a rewritten file.
        """
        self._iterators().state.refresh()

    def report(self) -> "Report":
        """How much of its time training has waited for this loader, and why."""
        from unstall._doctor.loaders import report_for

        return report_for(self, self._iterators().state.events, is_ours=True)

    def close(self) -> None:
        """Stop the workers and free the buffers. Batches stay valid, and iterating again restarts the loader."""
        self._iterators().state.close()

    def check_worker_number_rationality(self) -> None:
        if self.backend == "local":  # actors do not run on this machine's cores
            super().check_worker_number_rationality()

    def __enter__(self: _Loader) -> _Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return super().__len__() if self.steps_per_epoch is None else self.steps_per_epoch

    def __iter__(self) -> Any:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        stored, iterators = vars(self), self._iterators()
        iterators.keeps_workers = stored.get(_torch.KEPT_ITERATOR) is not None
        stored[_torch.KEPT_ITERATOR] = None  # first, so that it does not keep workers that the new epoch replaces
        try:
            epoch = self._get_iterator()
        finally:
            iterators.keeps_workers = False
        stored[_torch.KEPT_ITERATOR] = epoch  # as in torch: programs stop the workers through it
        return epoch

    def _get_iterator(self) -> Any:
        """Libraries such as torch_geometric wrap what this returns."""
        asked, iterators = perf_counter(), self._iterators()
        settings = self._current_settings(iterators)
        transfer = None
        if self.pin_memory or self.device is not None:
            transfer = iterators.state.transfers.get(self.device, self.pin_memory, self.pin_memory_device)
        epoch = iterators.begin(settings, transfer, self.steps_per_epoch, _torch.reported_length(self))
        iterators.state.events.started(self, asked, perf_counter())
        return epoch

    def __setattr__(self, name: str, value: Any) -> None:
        # Trainers release a loader's workers by clearing this attribute.
        if name == _torch.KEPT_ITERATOR and value is None and _STATE in vars(self):
            self.close()
            self._iterators().state.history.kept_seed = None
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != _STATE}
        return state | {_torch.KEPT_ITERATOR: None}

    def _iterators(self) -> IteratorFactory:
        """Made on first use, and stored past ``__setattr__``, whose writes trainers replay on their copies."""
        iterators: IteratorFactory | None = vars(self).get(_STATE)
        if iterators is None or iterators.state.owner != os.getpid():
            iterators = vars(self)[_STATE] = IteratorFactory()
        return iterators

    def _mark(self) -> LazyState:
        iterators = self._iterators()
        return iterators.checkpointer.mark(iterators.settings or read_settings(self, self._index_sampler))

    def _state_for_later(self) -> LazyState:
        """For trainers that need the state from before each batch, and save one in thousands."""
        return self._mark() if type(self).state_dict is DataLoader.state_dict else partial(dict, self.state_dict())

    def _current_settings(self, iterators: IteratorFactory) -> Settings:
        values = read_attributes(self)
        if iterators.settings is None or not all(map(operator.is_, values, iterators.attributes)):
            check_for_iteration(self)
            iterators.settings, iterators.attributes = read_settings(self, self._index_sampler), values
        return iterators.settings
