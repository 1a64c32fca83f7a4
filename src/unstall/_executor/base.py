"""The interface that every feed has."""

from collections.abc import Sized
from typing import Any, Protocol

from unstall._config.settings import Settings
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.reader import BatchRequest
from unstall._transport.failure import Failure


class Executor(Protocol):
    """Serves the batches that remain in one order. A closed feed can be replaced by a new one on the same order."""

    @property
    def closed(self) -> bool: ...

    def begin(self) -> None:
        """Start loading. Called once the order has started, and again if it began anew."""

    def take(self) -> Any:
        """The next batch, or the exception that takes its place. Raises StopIteration at the end of the lap."""

    def begin_epoch(self, settings: Settings) -> None:
        """An epoch begins in mid-lap. The feed closes if it cannot serve it as it is."""

    def abort(self) -> None:
        """Close after an interruption, which may have cost a message or a sample. The order has been rewound."""

    def close(self) -> None: ...


def lacks_replacements(request: BatchRequest, outcome: object, bad: Sized, cursor: SamplerCursor) -> bool:
    """Whether a wholly bad batch is to be loaded again, with the wider choice of spares that it has now been given."""
    return (
        isinstance(outcome, Failure | Exception) and len(bad) == request.size > 0 and cursor.widen_replacements(request)
    )
