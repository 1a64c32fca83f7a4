"""Calls the dataset and ``collate_fn`` as torch does, and says which sample an exception came from.

The functions that load by index, and `collate`, raise the user's exception wrapped in a `UserCodeError`.
"""

from collections.abc import Callable
from typing import Any

from unstall._errors import UserCodeError, name_indices
from unstall._inspect.batching import takes_batches
from unstall._inspect.sample_origin import name_sample, name_samples
from unstall._transport.status import POSITION
from unstall._util.user_calls import calls_user_code
from unstall._worker.fetching.mismatch import explain_collation_error


def load_batch(dataset: Any, keys: Any, batched: bool) -> Any:
    """Return what ``collate_fn`` is to be given for these keys. Without `batched`, `keys` is a single key."""
    if not batched:
        return load_sample(dataset, keys)
    if takes_batches(dataset):
        return load_at_once(dataset, keys)
    return load_samples(dataset, keys)


@calls_user_code("loading", key_variable="key")
def load_sample(dataset: Any, key: Any) -> Any:
    """Load one sample with the dataset's ``__getitem__``."""
    try:
        return dataset[key]
    except Exception as error:
        raise UserCodeError(error, f"loading {name_sample(dataset, key, error=error)}") from None


@calls_user_code("loading", key_variable="key")
def load_samples(dataset: Any, keys: Any) -> list[Any]:
    """Load the samples one after another, and stop at the first that fails."""
    samples = []
    key = None
    try:
        for key in keys:
            samples.append(dataset[key])
    except Exception as error:
        raise UserCodeError(error, f"loading {name_sample(dataset, key, error=error)}") from None
    return samples


@calls_user_code("loading", key_variable="key")
def load_samples_with_status(dataset: Any, keys: Any, thread_status: Any) -> list[Any]:
    """Like `load_samples`, but show the position of each sample in a worker's thread status.

    The two are kept apart since that would slow the main process's own cheap loads.
    """
    samples = []
    key = None
    try:
        for thread_status[POSITION], key in enumerate(keys):  # the loop itself stores the position, which is quickest
            samples.append(dataset[key])
    except Exception as error:
        raise UserCodeError(error, f"loading {name_sample(dataset, key, error=error)}") from None
    return samples


@calls_user_code("loading")
def load_at_once(dataset: Any, keys: Any) -> Any:
    """Load the samples with one call of the dataset's ``__getitems__``."""
    try:
        return dataset.__getitems__(keys)
    except Exception as error:
        raise UserCodeError(error, f"loading {name_samples(dataset, keys)}") from None


@calls_user_code("collating")
def collate(collate_fn: Callable[[Any], Any], samples: Any, keys: Any, dataset: Any) -> Any:
    """Call ``collate_fn``. `keys` and `dataset` serve only to name the samples if it fails."""
    try:
        return collate_fn(samples)
    except Exception as error:
        explained = explain_collation_error(error, samples, lambda position: name_sample(dataset, keys[position]))
        raise UserCodeError(explained, f"collating {name_indices(keys)}") from None


def in_main_process(call: Callable[..., Any], *args: Any) -> Any:
    """Call a function that may raise `UserCodeError`, and raise the user's own exception object in its place."""
    try:
        return call(*args)
    except UserCodeError as caught:
        error = caught.annotated()
    try:
        raise error  # outside the handler, so that its context is the user's own
    finally:
        del error  # its traceback refers to this frame, which would make a cycle
