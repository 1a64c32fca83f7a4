"""Finds the field in which the samples of a batch differ so that ``default_collate`` cannot join them."""

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

_MOST_NAMED = 8


def find_mismatch(samples: Sequence[Any], names: Sequence[str], path: str = "sample") -> str | None:
    """`names` says, for each sample, what to call it."""
    forms = [_form(sample) for sample in samples]
    counts = Counter(forms)
    if len(counts) > 1:
        usual = counts.most_common(1)[0][0]
        odd = [f"{form} at {name}" for form, name in zip(forms, names, strict=True) if form != usual]
        more = f", and {len(odd) - _MOST_NAMED} more" if len(odd) > _MOST_NAMED else ""
        return f"{path} is {usual} at {names[forms.index(usual)]}, but {', '.join(odd[:_MOST_NAMED])}{more}"
    first = samples[0]
    if isinstance(first, Mapping):
        fields: Any = list(first)
    elif _is_sequence(first):
        fields = range(len(first))
    else:
        return None
    for field in fields:
        name = f".{first._fields[field]}" if hasattr(first, "_fields") else f"[{field!r}]"
        if found := find_mismatch([sample[field] for sample in samples], names, path + name):
            return found
    return None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{'a tensor' if isinstance(value, torch.Tensor) else 'an array'} of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {sorted(map(str, value))}"
    if _is_sequence(value):
        return f"a sequence of length {len(value)}"
    if isinstance(value, numbers.Number | np.bool_):
        return "a number"
    return "None" if value is None else f"a {type(value).__name__}"
