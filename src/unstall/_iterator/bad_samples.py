"""Lists an epoch's bad samples, and counts them against ``max_errors``."""

import math
from typing import Any, NamedTuple

from unstall._config.settings import DEFAULT_MAX_ERRORS, Settings
from unstall._errors import warn_user
from unstall._inspect.sample_origin import name_sample
from unstall._sampling import samplers
from unstall._util.lengths import length_of
from unstall._util.package import public

# With max_errors=None, an epoch may have this share of bad samples, rounded up.
_DEFAULT_ERROR_SHARE = 0.01


@public
class BadSample(NamedTuple):
    """A sample that was skipped or replaced."""

    index: Any
    error: Exception


class BadSampleLog:
    """The samples that one epoch has skipped or replaced.

    The epoch's iterator owns it. The loader keeps it too until the next epoch begins, for ``loader.bad_samples``.
    """

    def __init__(self, settings: Settings, steps: int | None) -> None:
        self.samples: list[BadSample] = []
        self._settings = settings
        self._steps = steps

    def add(self, bad_samples: list[tuple[Any, Exception]]) -> None:
        """Record the index and the error of one or more samples, and warn of the epoch's first.

        Raises:
            RuntimeError: The epoch has had more than ``max_errors``. The samples are recorded all the same.
        """
        is_first = not self.samples
        self.samples += map(BadSample._make, bad_samples)
        max_errors = self._max_errors()
        if len(self.samples) > max_errors:
            latest = self.samples[-1]
            raise RuntimeError(
                f"This epoch has had {len(self.samples)} bad samples, and max_errors is {max_errors}. The latest was "
                f"{self._name(latest)}; loader.bad_samples lists them all."
            ) from latest.error
        if is_first:
            self._warn(self.samples[0])

    def _warn(self, sample: BadSample) -> None:
        outcome = "skipped" if self._settings.on_error == "skip" else "replaced"
        first_line, _, _ = str(sample.error).partition("\n")
        warn_user(
            f"A bad sample was {outcome}: {self._name(sample)} "
            f"raised {type(sample.error).__name__}: {first_line!r}. "
            "loader.bad_samples lists those of this epoch."
        )

    def _name(self, sample: BadSample) -> str:
        if self._settings.iterable:
            return f"item {sample.index} of the stream"
        return name_sample(self._settings.dataset, sample.index)

    def _max_errors(self) -> int:
        if self._settings.max_errors is not None:
            return self._settings.max_errors
        samples = self._samples_in_epoch()
        if samples is None:
            return DEFAULT_MAX_ERRORS
        return min(DEFAULT_MAX_ERRORS, math.ceil(_DEFAULT_ERROR_SHARE * samples))

    def _samples_in_epoch(self) -> int | None:
        """About how many samples the epoch has, or None if that cannot be known."""
        settings = self._settings
        if settings.iterable:
            return None
        sampler = settings.index_sampler
        batch_size = getattr(sampler, "batch_size", None) if settings.batched else 1
        if self._steps is not None and type(batch_size) is int:
            return self._steps * batch_size
        *_, innermost = samplers.layers(sampler)
        if settings.batched and innermost is sampler:  # its length would count batches
            return length_of(settings.dataset)
        return length_of(innermost)
