"""A Lightning callback that shows how long training waits for data."""

import contextlib
import importlib
import math
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from unstall._doctor.recording import probes
from unstall._errors import DataWarning
from unstall.integrations._hooks.empty_epochs import EMPTY_EPOCH
from unstall.integrations._hooks.lightning import EPOCH_ACTION, FETCH_ACTION

__all__ = ["StallMonitor"]

_WAIT_SHARE = "unstall/wait_share"
_EPOCH_WAIT_SHARE = "unstall/wait_share_epoch"


def _callback_class() -> type:
    """A base class that is a ``Callback`` of each Lightning package that is installed.

    Lightning comes under two names, and each trainer takes only callbacks of its own.
    """
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            bases.append(importlib.import_module(package).Callback)
    if not bases:
        raise ImportError("unstall.integrations.lightning needs Lightning: pip install 'unstall[lightning]'")
    distinct_bases = tuple(dict.fromkeys(bases))
    return type("_Callback", distinct_bases, {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = _callback_class()


class _ProfilerHook:
    """Takes the place of a method of the trainer's profiler, and tells a listener of each action before calling it.

    A `StallMonitor` owns it while training runs.
    """

    def __init__(self, profiler: Any, method_name: str, listener: Callable[[str], None]) -> None:
        self._profiler = profiler
        self._method_name = method_name
        self._listener = listener
        self._method = getattr(profiler, method_name)
        self._was_instance_attribute = method_name in vars(profiler)
        setattr(profiler, method_name, self)

    def __call__(self, action_name: str) -> None:
        self._listener(action_name)
        self._method(action_name)

    def remove(self) -> None:
        """Put the method back, unless something else has replaced this hook since."""
        if vars(self._profiler).get(self._method_name) is not self:
            return
        delattr(self._profiler, self._method_name)
        if self._was_instance_attribute:
            setattr(self._profiler, self._method_name, self._method)


class _Share:
    """The seconds spent waiting and training since they were last logged. A `StallMonitor` owns two."""

    def __init__(self) -> None:
        self.waiting = 0.0
        self.training = 0.0

    def take(self) -> float:
        """Return the share of the time that was spent waiting, and start again from zero."""
        total = self.waiting + self.training
        share = self.waiting / total if total else 0.0
        self.waiting = 0.0
        self.training = 0.0
        return share


class StallMonitor(_Callback):
    """Logs the share of its time that training waits for data, and warns of an epoch that is empty or short.

    It works with any loader or iterator: ``Trainer(callbacks=[StallMonitor()])``.

    ``unstall/wait_share`` is logged every ``log_every_n_steps`` batches, and covers those batches.
    ``unstall/wait_share_epoch`` is logged at the end of each epoch, and is in ``trainer.callback_metrics`` too.
    Validation and checkpoints count neither as waiting nor as training.
    """

    def __init__(self) -> None:
        self._hooks: list[_ProfilerHook] = []
        self._since_logged = _Share()
        self._in_epoch = _Share()
        self._waiting_since: float | None = None
        self._training_since = 0.0
        self._steps = 0
        self._batches: int | None = None  # so far in this epoch; None in one that was resumed, until its first
        self._fetch_gave_no_batch = False  # set after each fetch, and cleared when training on its batch starts

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A checkpoint may hold a monitor, and one from an earlier version lacks some of the attributes.
        StallMonitor.__init__(self)
        vars(self).update(state)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._remove_hooks()
        self._since_logged = _Share()
        self._in_epoch = _Share()
        self._steps = 0
        self._batches = None
        self._hooks = [
            _ProfilerHook(trainer.profiler, "start", self._on_action_start),
            _ProfilerHook(trainer.profiler, "stop", self._on_action_stop),
        ]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._batches = 0
        self._fetch_gave_no_batch = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fetch_gave_no_batch = False

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = perf_counter()
        for share in (self._since_logged, self._in_epoch):
            share.training += now - self._training_since
        self._training_since = now
        self._batches = batch_idx + 1
        self._fetch_gave_no_batch = False
        self._steps += 1
        if trainer.log_every_n_steps and self._steps % trainer.log_every_n_steps == 0:
            _log(trainer, _WAIT_SHARE, self._since_logged.take())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        share = self._in_epoch.take()
        if self._batches:
            _log(trainer, _EPOCH_WAIT_SHARE, share)
            trainer.callback_metrics[_EPOCH_WAIT_SHARE] = torch.tensor(share, device="cpu")
        problem = self._problem_with_epoch(trainer)
        if problem is not None:
            on_rank = f" on rank {trainer.global_rank}" if trainer.world_size > 1 else ""
            warnings.warn(f"Epoch {trainer.current_epoch}{on_rank} {problem}", DataWarning, stacklevel=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._remove_hooks()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_action_start(self, action: str) -> None:
        # From the start of the epoch's loop to its first fetch, Lightning is in iter(loader), which is waiting too.
        if action == EPOCH_ACTION or (action == FETCH_ACTION and self._waiting_since is None):
            self._waiting_since = perf_counter()

    def _on_action_stop(self, action: str) -> None:
        if action != FETCH_ACTION or self._waiting_since is None:
            return
        self._training_since = perf_counter()
        self._fetch_gave_no_batch = True
        for share in (self._since_logged, self._in_epoch):
            share.waiting += self._training_since - self._waiting_since
        self._waiting_since = None

    def _problem_with_epoch(self, trainer: Any) -> str | None:
        """The end of the warning about an empty or short epoch, or None if the epoch was in order.

        Only a loader that ends by itself is at fault. Limits, early stopping and a skipped epoch are the user's doing.
        """
        batches = self._batches
        planned = trainer.num_training_batches
        loaders = trainer.train_dataloader
        if batches is None or not self._fetch_gave_no_batch:
            return None
        if not batches:
            return EMPTY_EPOCH
        # Without a length, the number of batches that Lightning plans for is only ``limit_train_batches``.
        has_known_length = math.isfinite(planned) and _are_sized(loaders)
        if has_known_length and probes.leeway_of(loaders).is_short(batches, planned):
            return (
                f"was short: the training loader ended after {batches} of {planned} batches. "
                "Check its len(), and that each iter() starts afresh."
            )
        return None


def _log(trainer: Any, name: str, value: float) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({name: value}, step=trainer.global_step)


def _are_sized(loaders: Any) -> bool:
    """Whether a loader has a length, or each one in a nested collection has."""
    if isinstance(loaders, dict):
        return all(map(_are_sized, loaders.values()))
    if isinstance(loaders, list | tuple):
        return all(map(_are_sized, loaders))
    try:
        len(loaders)
    except (TypeError, NotImplementedError):
        return False
    return True
