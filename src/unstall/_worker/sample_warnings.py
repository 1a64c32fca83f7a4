"""Adds to each warning that a worker prints the sample that it was loading."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from unstall._inspect.sample_origin import name_sample, name_samples
from unstall._util.user_calls import declaration_of


def name_samples_in_warnings() -> None:
    """It holds for the rest of the process. The filters still see the warning's own text, so it shows as seldom."""
    warnings.showwarning = functools.partial(_show, warnings.showwarning)


def _show(show: Callable[..., None], message: Warning | str, *details: Any, **options: Any) -> None:
    doing = _what_is_loading()
    show(message if doing is None else f"{message} (while loading {doing})", *details, **options)


def _what_is_loading() -> str | None:
    inner_frames = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        call = declaration_of(frame.f_code)
        if call is None:
            inner_frames.append(frame)
            continue
        variables = frame.f_locals
        if call.purpose != "loading" or "dataset" not in variables:
            return None
        if call.key_variable is not None:
            return name_sample(variables["dataset"], variables[call.key_variable], inner_frames)
        return name_samples(variables["dataset"], variables["keys"]) if "keys" in variables else None
    return None
