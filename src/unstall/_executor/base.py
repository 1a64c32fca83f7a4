"""The interface that every feed has."""

from collections.abc import Sized
from typing import Any, Protocol

from unstall._config.settings import Settings
from unstall._sampling.cursor import Order
from unstall._sampling.reader import Request
from unstall._transport.failure import Failure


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

    def abort(self) -> None:
        """Close after an interruption, which may have cost a message or a sample. The order has been rewound."""

    def close(self) -> None: ...


def lacks_spares(request: Request, outcome: object, bad: Sized, order: Order) -> bool:
    """Whether a wholly bad batch is to be loaded again, with the wider choice of spares that it has now been given."""
    return isinstance(outcome, Failure | Exception) and len(bad) == request.size > 0 and order.widen_spares(request)
