"""Calls the dataset and ``collate_fn`` as torch does, and says which sample an exception came from."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Subset, default_collate

from unstall._errors import UserCodeError, is_fatal, name_index, name_indices
from unstall._transport.status import POSITION
from unstall._util.iteration import next_items
from unstall._util.user_calls import calls_user_code
from unstall._worker.fetching.mismatch import find_mismatch


def _beneath_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def takes_batches(dataset: Any) -> bool:
    """Whether the dataset has a ``__getitems__`` of its own. A stock Subset's only passes the call on."""
    return bool(getattr(_beneath_subsets(dataset), "__getitems__", None))


def can_split(dataset: Any) -> bool:
    """Whether the samples of a batch can be loaded apart with the same result."""
    if not takes_batches(dataset):
        return True
    dataset = _beneath_subsets(dataset)
    is_arrow = type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)
    if not is_arrow or dataset.format["type"] not in (None, "torch", "numpy"):
        return False
    # One missing number turns all that are formatted with it into floats.
    return dataset.format["type"] is None or not any(
        _lacks_numbers(chunk) for column in dataset.data.columns for chunk in column.chunks
    )


def _lacks_numbers(array: Any) -> bool:
    array = getattr(array, "storage", array)
    if hasattr(array, "field"):
        return any(_lacks_numbers(array.field(number)) for number in range(array.type.num_fields))
    if hasattr(array, "values"):
        return bool(array.null_count) or _lacks_numbers(array.values)
    return bool(array.null_count) and not any(word in str(array.type) for word in ("string", "binary"))


@calls_user_code("loading", key_variable="key")
def load_sample(dataset: Any, key: Any) -> Any:
    try:
        return dataset[key]
    except Exception as error:
        raise UserCodeError(error, f"loading {name_index(key)}") from None


@calls_user_code("loading", key_variable="key")
def load_samples(dataset: Any, keys: Any) -> list[Any]:
    samples, key = [], None
    try:
        for key in keys:
            samples.append(dataset[key])
    except Exception as error:
        raise UserCodeError(error, f"loading {name_index(key)}") from None
    return samples


@calls_user_code("loading", key_variable="key")
def load_samples_in_view(dataset: Any, keys: Any, thread_status: Any) -> list[Any]:
    """As `load_samples`, showing its place on a lane of the board. That would slow the trainer's own cheap loads."""
    samples, key = [], None
    try:
        for thread_status[POSITION], key in enumerate(keys):
            samples.append(dataset[key])
    except Exception as error:
        raise UserCodeError(error, f"loading {name_index(key)}") from None
    return samples


@calls_user_code("loading")
def load_at_once(dataset: Any, keys: Any) -> Any:
    try:
        return dataset.__getitems__(keys)
    except Exception as error:
        raise UserCodeError(error, f"loading {name_indices(keys)}") from None


@calls_user_code("collating")
def collate(collate_fn: Callable[[Any], Any], samples: Any, keys: Any) -> Any:
    try:
        return collate_fn(samples)
    except Exception as error:
        explained = _explain(error, samples, lambda: [f"dataset index {key!r}" for key in keys])
        raise UserCodeError(explained, f"collating {name_indices(keys)}") from None


def _explain(error: Exception, samples: Any, names: Callable[[], list[str]]) -> Exception:
    """In place of an error from the stock collation, one that says which field of which samples is at fault."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_stock = default_collate.__module__ in modules or "stack expects each tensor" in str(error)
    mismatch = None
    with contextlib.suppress(Exception):  # the samples need not be a list
        mismatch = find_mismatch(samples, names()) if is_stock and not is_fatal(error) else None
    if mismatch is None:
        return error
    advice = "Make them alike in the dataset, or pass a collate_fn that pads them or keeps them in a list."
    explained = RuntimeError(f"The samples of a batch do not match: {mismatch}. {advice} The error was: {error}")
    explained.__cause__ = error
    return explained


def load_batch(dataset: Any, keys: Any, batched: bool) -> Any:
    """What ``collate_fn`` is to be given."""
    if not batched:
        return load_sample(dataset, keys)
    return load_at_once(dataset, keys) if takes_batches(dataset) else load_samples(dataset, keys)


def in_main_process(call: Callable[..., Any], *args: Any) -> Any:
    """Call one of the functions above, and raise the user's own exception object if it fails."""
    try:
        return call(*args)
    except UserCodeError as caught:
        error = caught.annotated()
    try:
        raise error  # outside the handler, so that its context is the user's own
    finally:
        del error


class StreamBatches:
    """The batches of one pass over an iterable dataset. Not a generator, since it goes on after an exception."""

    @calls_user_code("loading")
    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batch_size: int | None, drop_last: bool) -> None:
        self._items: Iterator[Any] = iter(dataset)
        self._collate_fn, self._batch_size, self._drop_last = collate_fn, batch_size, drop_last
        self.begun = self.spent = self.in_mid_batch = False

    def __next__(self) -> Any:
        size, self.begun, self.in_mid_batch = self._batch_size or 1, True, True
        try:
            batch = self._next(size)
        except Exception:
            self.in_mid_batch = False
            raise
        self.in_mid_batch = False
        return batch

    @calls_user_code("loading")
    def _next(self, size: int) -> Any:
        items = next_items(self._items, size)
        if len(items) < size:
            self._items, self.spent = iter(()), True  # an iterator that rewinds by itself must not be asked again
            if not items or self._drop_last:
                raise StopIteration
        return self._collate(items)

    @calls_user_code("collating")
    def _collate(self, items: list[Any]) -> Any:
        try:
            return self._collate_fn(items if self._batch_size else items[0])
        except Exception as error:
            explained = _explain(error, items, lambda: [f"item {place} of the batch" for place in range(len(items))])
            if explained is error and not isinstance(error, StopIteration):
                raise
            raise UserCodeError(explained, "collating").error from error
