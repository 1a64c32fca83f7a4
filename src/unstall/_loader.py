"""The public `DataLoader`: its arguments, and the methods that users call. `_iterator` does the work."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils import data

from unstall import _torch
from unstall._config.arguments import AutoWorkers, PrefetchFactor, read_settings, read_watched_attributes, read_workers
from unstall._config.checks import check_added_arguments, check_for_iteration
from unstall._config.options import assign_options, with_option_defaults
from unstall._config.settings import OnError, Settings, Uneven
from unstall._iterator.bad_samples import BadSample
from unstall._iterator.checkpointing import LazyState
from unstall._iterator.iterator_factory import IteratorFactory
from unstall._iterator.lengths import batches_in_epoch, warn_of_unsuited_sampler
from unstall._util.package import public
from unstall.integrations._hooks.accelerate import survives_accelerate
from unstall.integrations._hooks.checkpoint import allow_missing_rank_keys
from unstall.integrations._hooks.lightning import survives_lightning

if TYPE_CHECKING:
    from unstall._doctor.report import Report

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader", bound="DataLoader[Any]")
_FACTORY_ATTRIBUTE = "_unstall_iterators"

allow_missing_rank_keys()


@public
@survives_accelerate
@survives_lightning
@with_option_defaults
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
        steps_per_epoch: Makes an epoch the next so many batches, from one reshuffled pass after another.
        mode: ``"shared"`` seeds each sample by itself, so that batches are the same for any number of workers.
            ``"torch"`` gives torch's sequence of random augmentations, bit for bit, at torch's pace.
        threads_per_worker: So many ``__getitem__`` calls run at once in each worker, or else in the main process.
        max_buffer_bytes: A bound on the batches that are loaded but not yet delivered; one is always admitted.
            ``None`` picks an eighth of the free memory.
        on_error: ``"skip"`` leaves out a sample that raises, and ``"replace"`` loads another in its place.
        max_errors: How many bad samples an epoch may have. ``None`` is 1%, rounded up, and at most 100.
        backend: ``"ray"`` runs the workers as actors on a Ray cluster.
        ray_options: The resources and placement of each actor, as for Ray's ``Actor.options``.
        fuse: Workers do the work of Pillow and torchvision with faster kernels that give the same bits.
            ``False`` runs those libraries as they are.
        image_cache_bytes: The workers share this much memory for the decoded pixels of JPEG and PNG files, and so
            decode each file only once.
        resume: ``"state"`` resumes a stream from its own ``state_dict``, if it has one. ``"replay"`` always reads the
            pass again from its start.
        snapshot_every_n_steps: How often to take the ``state_dict`` of a stream or a sampler. ``None`` is as often as
            costs 2% of the time. The batches since are read again at a resume.
        uneven: For ranks with unequal amounts of data. ``"stop"`` ends every rank's pass when the first runs out, and
            ``"repeat"`` when the last does. ``"allow"`` leaves out a ``DistributedSampler``'s padding.
        process_group: The ranks that divide the data between them. ``None`` is all ranks.
    """

    # For type checkers. The defaults and the checks of these attributes come from `_config.options.OPTIONS`.
    device: torch.device | str | int | None
    steps_per_epoch: int | None
    mode: Literal["shared", "torch"]
    threads_per_worker: int
    max_buffer_bytes: int | None
    on_error: OnError
    max_errors: int | None
    backend: Literal["local", "ray"]
    ray_options: Mapping[str, Any] | None
    fuse: bool
    image_cache_bytes: int
    resume: Literal["state", "replay"]
    snapshot_every_n_steps: int | None
    uneven: Uneven | None
    process_group: "torch.distributed.ProcessGroup | None"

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
        fuse: bool = True,
        image_cache_bytes: int = 0,
        resume: Literal["state", "replay"] = "state",
        snapshot_every_n_steps: int | None = None,
        uneven: Uneven | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        assign_options(self, locals())
        workers = read_workers(num_workers)
        check_added_arguments(self, dataset, workers)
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
        """The number of workers. With ``"auto"``, it is the number that there are at this moment."""
        # The value is stored under the property's own name, because Lightning looks for it there.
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
        log = self._iterators().bad_sample_log
        if log is None:
            return []
        return list(log.samples)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, after the batches that it has delivered. Cheap enough to call at every step."""
        build_state = self._capture_state()
        return build_state()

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
        """Warn, as torch does, if there are more workers than this machine has cores."""
        if self.backend == "local":  # actors do not run on this machine's cores
            super().check_worker_number_rationality()

    def __enter__(self: _Loader) -> _Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if self.uneven is None:
            return super().__len__()
        settings = read_settings(self, self._index_sampler)
        if settings.iterable and not settings.ends_with_other_ranks:
            return super().__len__()
        return batches_in_epoch(settings)

    def __iter__(self) -> Any:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        # As in torch, the loader keeps the iterator of persistent workers, and programs stop the workers through it.
        stored = vars(self)
        iterators = self._iterators()
        iterators.reuses_persistent_workers = stored.get(_torch.KEPT_ITERATOR) is not None
        stored[_torch.KEPT_ITERATOR] = None  # first, so that it does not keep workers that the new epoch replaces
        try:
            iterator = self._get_iterator()
        finally:
            iterators.reuses_persistent_workers = False
        stored[_torch.KEPT_ITERATOR] = iterator
        return iterator

    def _get_iterator(self) -> Any:
        """Begin an epoch. This is a private method of torch's, whose result libraries such as torch_geometric wrap."""
        asked_at = perf_counter()
        iterators = self._iterators()
        settings = self._current_settings(iterators)
        transfer = None
        if self.pin_memory or self.device is not None:
            transfer = iterators.state.transfers.get(self.device, self.pin_memory, self.pin_memory_device)
        iterator = iterators.begin_epoch(settings, transfer, self.steps_per_epoch, _torch.reported_length(self))
        iterators.state.events.started(self, asked_at, perf_counter())
        return iterator

    def __setattr__(self, name: str, value: Any) -> None:
        # Trainers release a loader's workers by clearing the iterator that it keeps.
        clears_iterator = name == _torch.KEPT_ITERATOR and value is None
        if clears_iterator and _FACTORY_ATTRIBUTE in vars(self):
            self.close()
            self._iterators().state.history.kept_seed = None
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the loader's arguments, and none of its running state."""
        attributes = {name: value for name, value in vars(self).items() if name != _FACTORY_ATTRIBUTE}
        return attributes | {_torch.KEPT_ITERATOR: None}

    def _iterators(self) -> IteratorFactory:
        """The holder of all running state. It is made on first use, and made again in a forked process."""
        iterators: IteratorFactory | None = vars(self).get(_FACTORY_ATTRIBUTE)
        if iterators is None or iterators.state.owner_pid != os.getpid():
            iterators = IteratorFactory()
            # Not through __setattr__, because trainers repeat those assignments on their copies of the loader.
            vars(self)[_FACTORY_ATTRIBUTE] = iterators
        return iterators

    def _capture_state(self) -> LazyState:
        """Note where the loader stands. Calling the result builds the state from that."""
        iterators = self._iterators()
        settings = iterators.settings or read_settings(self, self._index_sampler)
        return iterators.checkpointer.capture(settings)

    def _lazy_state_dict(self) -> LazyState:
        """Like `state_dict`, but most of the work waits until the result is called.

        It is for trainers that need the state from before each batch, and save only one in thousands.
        """
        if type(self).state_dict is DataLoader.state_dict:
            return self._capture_state()
        return partial(dict, self.state_dict())  # what a subclass adds to the state can only be had at once

    def _current_settings(self, iterators: IteratorFactory) -> Settings:
        """The settings for the next epoch. They are checked and read again only if an attribute has been replaced."""
        attributes = read_watched_attributes(self)
        if iterators.settings is None or not all(map(operator.is_, attributes, iterators.watched_attributes)):
            check_for_iteration(self)
            iterators.settings = read_settings(self, self._index_sampler)
            iterators.watched_attributes = attributes
            if self.uneven == "allow" or self.process_group is not None:
                warn_of_unsuited_sampler(iterators.settings)
        return iterators.settings
