"""The outcomes of a task. Each batch or sample ends up either encoded, or as the failure that prevented it."""

from typing import Any

from unstall._errors import UserCodeError, name_indices
from unstall._inspect.unpicklable import path_to_unpicklable
from unstall._transport.encoding import BatchWriter, EncodedBatch
from unstall._transport.failure import CapturedError, Failure
from unstall._transport.pickling import dumps

Outcomes = list[EncodedBatch | Failure]


def encode_batch(writer: BatchWriter, batch: Any, keys: Any) -> EncodedBatch:
    """Write a collated batch for the main process. `keys` is None for a batch of an iterable dataset.

    If that fails, it raises a `UserCodeError` that names the part of the batch that could not be pickled.
    """
    try:
        return writer.encode(batch)
    except Exception as error:
        part = path_to_unpicklable({"batch": batch}, dumps) or "a batch"
        origin = "" if keys is None else f" from {name_indices(keys)}"
        raise UserCodeError(error, f"pickling {part}{origin}, to send it to the main process") from None


def failure_of(caught: UserCodeError, worker_id: int) -> Failure:
    """Put an error of the user's code in a form that can be sent. One that came from another worker is passed on."""
    if isinstance(caught, CapturedError):
        return caught.failure
    return Failure.capture(caught.error, caught.doing, worker_id)
