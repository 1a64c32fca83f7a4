"""The options of ``install()``: their checks, and how they reach the processes that this one launches.

It imports no torch, so that ``unstall run`` can check them before its script starts.
"""

import difflib
import importlib.util
import json
import operator
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from unstall._config.combinations import check_combination
from unstall._config.options import OPTIONS, check_option

_VARIABLE = "UNSTALL_OPTIONS"

# Two of torch's arguments have a value that only unstall's loader understands.
_ADDED_VALUES = {"num_workers": "auto", "persistent_workers": False}
NAMES = (*(option.name for option in OPTIONS), *_ADDED_VALUES)  # in the order of their checks


class InheritedOptions(NamedTuple):
    """What the process that launched this one had given to ``install()``."""

    values: dict[str, Any]
    lost: list[str]  # the names of those whose values cannot be written as JSON


def with_defaults(options: Mapping[str, Any]) -> SimpleNamespace:
    """Return an object with an attribute for every option of the loader, as its checks expect."""
    defaults = {option.name: option.default for option in OPTIONS}
    return SimpleNamespace(**(defaults | dict(options)))


def check_install_options(given: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
    """Raise if a name is unknown, a value is wrong, or the options cannot be used together with the earlier ones."""
    for name, value in given.items():
        _check_name(name)
        added_value = _ADDED_VALUES.get(name)
        if name in _ADDED_VALUES and not (type(value) is type(added_value) and value == added_value):
            raise ValueError(
                f"install() takes only {name}={added_value!r}, but got {name}={value!r}. "
                "Give any other value where the loader is built."
            )
    for option in OPTIONS:
        if option.name in given:
            check_option(option, given[option.name])
    options = {**earlier, **given}
    check_combination(with_defaults(options), has_workers=True, has_auto_workers="num_workers" in options)
    if given.get("backend") == "ray" and importlib.util.find_spec("ray") is None:
        raise ImportError("backend='ray' needs Ray: pip install 'unstall[ray]'")


def _check_name(name: str) -> None:
    if name in NAMES:
        return
    similar = difflib.get_close_matches(name, NAMES, n=1, cutoff=0.75)
    hint = f"Did you mean {similar[0]}?" if similar else f"Its options are {', '.join(sorted(NAMES))}."
    raise TypeError(f"install() has no option {name!r}. {hint}")


def pass_on(options: Mapping[str, Any]) -> None:
    """Put the options in the environment, in place of any earlier ones."""
    if not options:
        os.environ.pop(_VARIABLE, None)
        return
    values = {}
    lost = []
    for name, value in options.items():
        try:
            values[name] = json.loads(json.dumps(value, default=_as_plain_value))
        except TypeError:
            lost.append(name)
    os.environ[_VARIABLE] = json.dumps(InheritedOptions(values, lost))


def _as_plain_value(value: Any) -> Any:
    if type(value).__name__ == "device":
        return str(value)
    return operator.index(value)  # a NumPy integer. Anything else raises TypeError


def inherited() -> InheritedOptions:
    """Return the options that are in the environment."""
    return InheritedOptions(*json.loads(os.environ.get(_VARIABLE, "[{}, []]")))
