"""The interface that every feed has."""

from typing import Any, Protocol

from unstall._settings import Settings


class Feed(Protocol):
    """Serves the batches that remain in one order. A closed feed can be replaced by a new one on the same order."""

    @property
    def closed(self) -> bool: ...

    def begin(self) -> None:
        """Start loading. Called once the order has started, and again if it began anew."""

    def take(self) -> Any:
        """The next batch, or the exception that takes its place. Raises StopIteration at the end of the lap."""

    def begin_epoch(self, settings: Settings) -> None:
        """An epoch begins in mid-lap. The feed closes if it cannot serve it as it is."""

    def close(self) -> None: ...
