"""Finds the field of a batch's samples that ``default_collate`` cannot join."""

import contextlib
import numbers
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from unstall._errors import is_fatal

_MAX_NAMED_SAMPLES = 8

NameSample = Callable[[int], str]  # is given a sample's position in the batch


def explain_collation_error(error: Exception, samples: Any, name_sample: NameSample) -> Exception:
    """For an error of the default collation, return one that says which field of which samples is at fault.

    Any other error is returned as it is, and so is one for which no such field is found.
    """
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_from_default = default_collate.__module__ in modules or "stack expects each tensor" in str(error)
    explained = None
    with contextlib.suppress(Exception):  # the samples need not be a list
        if is_from_default and not is_fatal(error):
            explained = _explain_mismatch(error, samples, name_sample) or _explain_type(error, samples, name_sample)
    if explained is None:
        return error
    explained.__cause__ = error
    return explained


def _explain_mismatch(error: Exception, samples: Any, name_sample: NameSample) -> Exception | None:
    for path, values in _fields(samples, "sample"):
        forms = [_form_of(value) for value in values]
        if len(set(forms)) > 1:
            return RuntimeError(
                f"The samples of a batch do not match: {_describe_mismatch(forms, name_sample, path)}. Make them alike "
                f"in the dataset, or pass a collate_fn that pads them or keeps them in a list. The error was: {error}"
            )
    return None


def _explain_type(error: Exception, samples: Any, name_sample: NameSample) -> Exception | None:
    """Find a field that is alike in all samples, and of a type that cannot be collated."""
    if type(error) is not TypeError:
        return None
    for path, values in _fields(samples, "sample"):
        first = values[0]
        if isinstance(first, Mapping | torch.Tensor) or _is_sequence(first):
            continue
        try:
            default_collate([first])
        except TypeError:
            form = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else _form_of(first)
            return TypeError(
                f"{path} cannot be collated: it is {form}, as at {name_sample(0)}. Make it a tensor or a number in "
                f"the dataset, or pass a collate_fn that keeps it in a list. The error was: {error}"
            )
    return None


def _fields(values: Sequence[Any], path: str) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield `path` with `values`, which are what each sample holds there, and then the same for each field within."""
    yield path, values
    first = values[0]
    fields: Any = ()
    if isinstance(first, Mapping):
        fields = list(first)
    elif _is_sequence(first):
        fields = range(len(first))
    for field in fields:
        step = f"[{field!r}]"
        if hasattr(first, "_fields"):  # a named tuple
            step = f".{first._fields[field]}"
        yield from _fields([value[field] for value in values], path + step)


def _describe_mismatch(forms: list[str], name_sample: NameSample, path: str) -> str:
    """Name one sample that has the commonest form, and then those that have another."""
    [(usual_form, _)] = Counter(forms).most_common(1)
    unusual = [position for position, form in enumerate(forms) if form != usual_form]
    named = [f"{forms[position]} at {name_sample(position)}" for position in unusual[:_MAX_NAMED_SAMPLES]]
    text = f"{path} is {usual_form} at {name_sample(forms.index(usual_form))}, but {', '.join(named)}"
    if len(unusual) > _MAX_NAMED_SAMPLES:
        text += f", and {len(unusual) - _MAX_NAMED_SAMPLES} more"
    return text


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _form_of(value: Any) -> str:
    """Put into words what must be alike in every sample for a field to be collated."""
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, np.ndarray):
        return f"an array of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {sorted(map(str, value))}"
    if _is_sequence(value):
        return f"a sequence of length {len(value)}"
    if isinstance(value, numbers.Number | np.bool_):
        return "a number"
    if value is None:
        return "None"
    return f"a {type(value).__name__}"
