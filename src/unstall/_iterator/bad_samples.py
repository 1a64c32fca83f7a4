"""Counts an epoch's bad samples against ``max_errors``."""

import math
from typing import Any, NamedTuple

from unstall._config.settings import Settings
from unstall._errors import name_index, warn_user
from unstall._sampling import samplers
from unstall._util.lengths import length_of
from unstall._util.package import public

_DEFAULT_SHARE = 0.01
_DEFAULT_MOST = 100


@public
class BadSample(NamedTuple):
    """A sample that was skipped or replaced."""

    index: Any
    error: Exception


class BadSampleLog:
    def __init__(self, settings: Settings, steps: int | None) -> None:
        self.samples: list[BadSample] = []
        self._settings, self._steps = settings, steps

    def count(self, found: list[tuple[Any, Exception]]) -> None:
        settings, first = self._settings, not self.samples
        self.samples += map(BadSample._make, found)
        most = self._default_most() if settings.max_errors is None else settings.max_errors
        if len(self.samples) > most:
            last = self.samples[-1]
            raise RuntimeError(
                f"This epoch has had {len(self.samples)} bad samples, and max_errors is {most}. The latest was "
                f"{name_index(last.index)}; loader.bad_samples lists them all."
            ) from last.error
        if first:
            index, error = self.samples[0]
            warn_user(
                f"A bad sample was {'skipped' if settings.on_error == 'skip' else 'replaced'}: {name_index(index)} "
                f"raised {type(error).__name__}: {str(error).partition(chr(10))[0]!r}. "
                "loader.bad_samples lists those of this epoch."
            )

    def _default_most(self) -> int:
        settings = self._settings
        size = getattr(settings.index_sampler, "batch_size", None) if settings.batched else 1
        if self._steps is not None and type(size) is int:
            samples: int | None = self._steps * size
        else:
            *_, core = samplers.layers(settings.index_sampler)
            is_batches = settings.batched and core is settings.index_sampler
            samples = length_of(settings.dataset if is_batches else core)
        return _DEFAULT_MOST if samples is None else min(_DEFAULT_MOST, math.ceil(_DEFAULT_SHARE * samples))
