"""Finds the field in which the samples of a batch differ so that ``default_collate`` cannot join them."""

import contextlib
import numbers
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from unstall._errors import is_fatal

_MAX_NAMED_SAMPLES = 8


def explain_collation_error(error: Exception, samples: Any, name_samples: Callable[[], list[str]]) -> Exception:
    """For an error of the default collation, return one that says which field of which samples is at fault.

    Any other error is returned as it is, and so is one for which no such field is found. `name_samples` gives what to
    call each sample.
    """
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_from_default = default_collate.__module__ in modules or "stack expects each tensor" in str(error)
    mismatch = None
    with contextlib.suppress(Exception):  # the samples need not be a list
        if is_from_default and not is_fatal(error):
            mismatch = _find_mismatch(samples, name_samples(), "sample")
    if mismatch is None:
        return error
    advice = "Make them alike in the dataset, or pass a collate_fn that pads them or keeps them in a list."
    explained = RuntimeError(f"The samples of a batch do not match: {mismatch}. {advice} The error was: {error}")
    explained.__cause__ = error
    return explained


def _find_mismatch(values: Sequence[Any], names: Sequence[str], path: str) -> str | None:
    """Describe the first difference in form between `values`, which are what each sample holds at `path`."""
    forms = [_form_of(value) for value in values]
    if len(set(forms)) > 1:
        return _describe_mismatch(forms, names, path)
    first = values[0]
    if isinstance(first, Mapping):
        fields: Any = list(first)
    elif _is_sequence(first):
        fields = range(len(first))
    else:
        return None
    for field in fields:
        step = f"[{field!r}]"
        if hasattr(first, "_fields"):  # a named tuple
            step = f".{first._fields[field]}"
        mismatch = _find_mismatch([value[field] for value in values], names, path + step)
        if mismatch:
            return mismatch
    return None


def _describe_mismatch(forms: list[str], names: Sequence[str], path: str) -> str:
    """Name one sample that has the commonest form, and then those that have another."""
    [(usual_form, _)] = Counter(forms).most_common(1)
    usual_name = names[forms.index(usual_form)]
    unusual = [f"{form} at {name}" for form, name in zip(forms, names, strict=True) if form != usual_form]
    text = f"{path} is {usual_form} at {usual_name}, but {', '.join(unusual[:_MAX_NAMED_SAMPLES])}"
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
