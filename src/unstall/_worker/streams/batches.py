"""Groups a stream's items into batches, as torch does."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from unstall._errors import UserCodeError
from unstall._util.iteration import next_items
from unstall._util.user_calls import calls_user_code
from unstall._worker.fetching.mismatch import explain_collation_error


@calls_user_code("loading")
def open_stream(dataset: Iterable[Any]) -> Iterator[Any]:
    """Call ``iter()`` on a dataset."""
    return iter(dataset)


class StreamBatches:
    """Reads and collates the batches of one iterator. It lasts for one pass.

    It raises the user's exceptions unwrapped. It is not a generator, since it must go on after one.
    """

    def __init__(self, iterator: Iterator[Any], batch_size: int | None, drop_last: bool) -> None:
        self.iterator = iterator
        self.exhausted = False  # the iterator has ended. One that rewinds by itself must not be asked again
        self.dropped = 0  # the items that `drop_last` has left out
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._to_open_again: Any = None

    def retry_if_empty(self, dataset: Any) -> None:
        """Open the dataset again if it gives no first item, since its loaded state may stand at the last pass's end."""
        self._to_open_again = dataset

    @calls_user_code("loading")
    def read(self) -> list[Any]:
        """Return the items of the next batch, or raise StopIteration."""
        if self.exhausted:
            raise StopIteration
        size = self._batch_size or 1
        items = next_items(self.iterator, size)
        if self._to_open_again is not None:
            dataset = self._to_open_again
            self._to_open_again = None
            if not items:
                self.iterator = open_stream(dataset)
                items = next_items(self.iterator, size)
        if len(items) < size:
            self.exhausted = True
            if not items or self._drop_last:
                self.dropped = len(items)
                raise StopIteration
        return items

    @calls_user_code("collating")
    def collate(self, collate_fn: Callable[[Any], Any], items: list[Any]) -> Any:
        try:
            return collate_fn(items if self._batch_size else items[0])
        except Exception as error:
            explained = explain_collation_error(error, items, "item {} of the batch".format)
            if explained is error and not isinstance(error, StopIteration):
                raise
            # `UserCodeError` turns a StopIteration, which would pass for the end of the stream, into a RuntimeError.
            raise UserCodeError(explained, "collating").error from error
