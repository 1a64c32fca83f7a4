"""The interface that every executor has, and what they share in handling bad samples."""

from collections.abc import Sized
from typing import Any, NamedTuple, Protocol

from unstall._config.settings import Settings
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.reader import BatchRequest
from unstall._transport.failure import Failure


class BatchesLeft(NamedTuple):
    """How many more batches a pass is sure to give. It is 0 only at the end."""

    batches: int
    is_all: bool


class Executor(Protocol):
    """Serves the batches that remain in one pass.

    The pass owns it. Once it is closed, the pass can replace it with a new one that goes on from the same cursor.
    """

    @property
    def closed(self) -> bool:
        """Whether it can serve no more batches."""

    def begin(self) -> None:
        """Start loading. It is called once the cursor has started, and again if ``set_epoch`` makes it start anew."""

    def take(self) -> Any:
        """Return the next batch, or raise the exception that takes its place, or StopIteration after the last."""

    def begin_epoch(self, settings: Settings) -> None:
        """Go on into an epoch that begins in the middle of the pass, or close if that needs a new executor."""

    def abort(self) -> None:
        """Close after an interruption, which may have cost a message or a sample. The cursor has been rewound."""

    def close(self) -> None:
        """Release what was loaded ahead, and any workers that serve only this executor."""


def try_wider_replacements(request: BatchRequest, outcome: object, bad: Sized, cursor: SamplerCursor) -> bool:
    """If a batch failed because all its samples were bad, let it take replacements from more than one other batch.

    Returns True if it did, and the caller then loads the batch again. That happens at most once for each request.
    """
    if not isinstance(outcome, Failure | Exception):
        return False
    is_wholly_bad = request.size > 0 and len(bad) == request.size
    return is_wholly_bad and cursor.widen_replacements(request)
