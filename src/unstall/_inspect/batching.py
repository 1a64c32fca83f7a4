"""Finds out how a dataset's batches can be loaded: in one call, and whether also in parts."""

import sys
from typing import Any

from torch.utils.data import Subset


def takes_batches(dataset: Any) -> bool:
    """Whether the dataset has a ``__getitems__`` of its own. That of torch's ``Subset`` only passes the call on."""
    return bool(getattr(_beneath_subsets(dataset), "__getitems__", None))


def can_split(dataset: Any) -> bool:
    """Whether the samples of a batch can be loaded in several parts with the same result.

    A ``__getitems__`` may treat its samples together. Only that of a Hugging Face ``Dataset`` is known well enough.
    """
    if not takes_batches(dataset):
        return True
    dataset = _beneath_subsets(dataset)
    hugging_face_dataset = getattr(sys.modules.get("datasets"), "Dataset", None)
    if type(dataset) is not hugging_face_dataset:
        return False
    format_type = dataset.format["type"]
    if format_type is None:
        return True
    if format_type not in ("torch", "numpy"):
        return False
    # One missing number turns all that are formatted with it into floats.
    return not any(_has_missing_numbers(chunk) for column in dataset.data.columns for chunk in column.chunks)


def _beneath_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _has_missing_numbers(array: Any) -> bool:
    """Whether an Arrow array, or one nested in it, holds a null in place of anything but text or bytes."""
    array = getattr(array, "storage", array)  # an extension array keeps its values there
    if hasattr(array, "field"):  # an array of structs
        return any(_has_missing_numbers(array.field(number)) for number in range(array.type.num_fields))
    if hasattr(array, "values"):  # an array of lists
        return bool(array.null_count) or _has_missing_numbers(array.values)
    if not array.null_count:
        return False
    type_name = str(array.type)
    return "string" not in type_name and "binary" not in type_name
