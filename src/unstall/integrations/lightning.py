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
from unstall.integrations._hooks.lightning import EPOCH_ACTION, FETCH_ACTION

__all__ = ["StallMonitor"]

_WAIT_SHARE, _EPOCH_WAIT_SHARE = "unstall/wait_share", "unstall/wait_share_epoch"


def _callback_class() -> type:
    """Lightning comes under two names, and each trainer takes only callbacks of its own."""
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            bases.append(importlib.import_module(package).Callback)
    if not bases:
        raise ImportError("unstall.integrations.lightning needs Lightning: pip install 'unstall[lightning]'")
    return type("_Callback", tuple(dict.fromkeys(bases)), {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = _callback_class()


class _Tap:
    """Stands for a method of the trainer's profiler, and tells a listener of each action too."""

    def __init__(self, profiler: Any, name: str, listener: Callable[[str], None]) -> None:
        self._profiler, self._name, self._listener = profiler, name, listener
        self._method, self._was_own = getattr(profiler, name), name in vars(profiler)
        setattr(profiler, name, self)

    def __call__(self, action_name: str) -> None:
        self._listener(action_name)
        self._method(action_name)

    def remove(self) -> None:
        if vars(self._profiler).get(self._name) is self:
            delattr(self._profiler, self._name)
            if self._was_own:
                setattr(self._profiler, self._name, self._method)


class _Share:
    def __init__(self) -> None:
        self.waiting = self.training = 0.0

    def take(self) -> float:
        share = self.waiting / ((self.waiting + self.training) or 1.0)
        self.waiting = self.training = 0.0
        return share


class StallMonitor(_Callback):
    """Logs the share of its time that training waits for data, and warns of an epoch that is empty or short.

    It works with any loader or iterator: ``Trainer(callbacks=[StallMonitor()])``.

    ``unstall/wait_share`` is logged every ``log_every_n_steps`` batches, and covers those batches.
    ``unstall/wait_share_epoch`` is logged at the end of each epoch, and is in ``trainer.callback_metrics`` too.
    Validation and checkpoints count neither as waiting nor as training.
    """

    def __init__(self) -> None:
        self._taps: list[_Tap] = []
        self._lately, self._in_epoch = _Share(), _Share()
        self._waiting_since: float | None = None
        self._training_since = 0.0
        self._steps = 0
        self._batches: int | None = None  # so far in this epoch; None in one that was resumed, until its first
        self._fetched_in_vain = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._untap()
        self._lately, self._in_epoch, self._steps, self._batches = _Share(), _Share(), 0, None
        self._taps = [_Tap(trainer.profiler, "start", self._begins), _Tap(trainer.profiler, "stop", self._ends)]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._batches, self._fetched_in_vain = 0, False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fetched_in_vain = False

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = perf_counter()
        for share in (self._lately, self._in_epoch):
            share.training += now - self._training_since
        self._training_since, self._batches, self._fetched_in_vain = now, batch_idx + 1, False
        self._steps += 1
        if trainer.log_every_n_steps and self._steps % trainer.log_every_n_steps == 0:
            _log(trainer, _WAIT_SHARE, self._lately.take())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        share = self._in_epoch.take()
        if self._batches:
            _log(trainer, _EPOCH_WAIT_SHARE, share)
            trainer.callback_metrics[_EPOCH_WAIT_SHARE] = torch.tensor(share, device="cpu")
        if (complaint := self._complaint(trainer)) is not None:
            rank = f" on rank {trainer.global_rank}" if trainer.world_size > 1 else ""
            warnings.warn(f"Epoch {trainer.current_epoch}{rank} {complaint}", stacklevel=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._untap()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._untap()

    def _untap(self) -> None:
        while self._taps:
            self._taps.pop().remove()

    def _begins(self, action: str) -> None:
        """From the start of the epoch's loop to its first fetch, Lightning is in ``iter(loader)``."""
        if action == EPOCH_ACTION or (action == FETCH_ACTION and self._waiting_since is None):
            self._waiting_since = perf_counter()

    def _ends(self, action: str) -> None:
        if action == FETCH_ACTION and self._waiting_since is not None:
            self._training_since, self._fetched_in_vain = perf_counter(), True
            for share in (self._lately, self._in_epoch):
                share.waiting += self._training_since - self._waiting_since
            self._waiting_since = None

    def _complaint(self, trainer: Any) -> str | None:
        """Only a loader that ends by itself is at fault: limits, early stopping and a skipped epoch are the user's."""
        batches, planned, loaders = self._batches, trainer.num_training_batches, trainer.train_dataloader
        if batches is None or not self._fetched_in_vain:
            return None
        if not batches:
            return (
                "was empty: the training loader gave no batch. An iterator can be read only once, and a source "
                "that resets itself only at its StopIteration needs unstall.prefetch(source)."
            )
        if math.isfinite(planned) and _is_sized(loaders) and probes.leeway_of(loaders).is_short(batches, planned):
            return (
                f"was short: the training loader ended after {batches} of {planned} batches. "
                "Check its len(), and that each iter() starts afresh."
            )
        return None


def _log(trainer: Any, name: str, value: float) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({name: value}, step=trainer.global_step)


def _is_sized(loaders: Any) -> bool:
    """Otherwise the number of batches that Lightning plans for is only ``limit_train_batches``."""
    if isinstance(loaders, dict | list | tuple):
        return all(map(_is_sized, loaders.values() if isinstance(loaders, dict) else loaders))
    try:
        len(loaders)
    except (TypeError, NotImplementedError):
        return False
    return True
