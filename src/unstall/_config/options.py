"""The table of the options that unstall's loader has and torch's lacks.

To add an option, give it a row in `OPTIONS`, a keyword and a line of docstring in `DataLoader`, and a field in
`Settings`. The row drives the default on the class, the assignment, the check, and the reading for each epoch.
Rules that involve several arguments are in `combinations` and `checks`. Only the checks that need torch import it.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

_Class = TypeVar("_Class", bound=type[Any])


class Option(NamedTuple):
    """One keyword of `DataLoader`, which is stored in the attribute of the same name."""

    name: str
    default: Any
    choices: tuple[str, ...] = ()  # the only values allowed, for an option that is one of a few words
    check: Callable[[str, Any], None] | None = None  # is given the name and the value, and raises if that is wrong
    setting: str | None = None  # the field of `Settings` that gets the value
    convert: Callable[[Any], Any] | None = None  # is applied to the value on its way to that field
    is_watched: bool = True  # whether assigning to it makes the next epoch check and read all arguments again

    def is_unset(self, value: Any) -> bool:
        """Whether a value means "not given", and so is neither checked nor converted."""
        return value is None and self.default is None


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise ValueError unless the value is one of the choices."""
    if isinstance(value, str) and value in choices:
        return
    all_but_last = ", ".join(map(repr, choices[:-1]))
    raise ValueError(f"{name} should be {all_but_last} or {choices[-1]!r}, but got {name}={value!r}")


def check_whole_number(
    name: str, value: Any, *, minimum: int | None = None, allow_float: bool = False, alternative: str = ""
) -> None:
    """Raise ValueError unless the value is a whole number, of at least `minimum` if that is given.

    `allow_float` admits a float with no fraction, since people write 2e9. `alternative` is added to the message, to
    say what else the argument may be.
    """
    is_whole = isinstance(value, numbers.Integral)
    if allow_float and isinstance(value, float):
        is_whole = value.is_integer()
    if not is_whole or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} should be a whole number{bound}{alternative}, but got {name}={value!r}")


def _check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} should be True or False, but got {name}={value!r}")


def _check_device(_name: str, value: Any) -> None:
    from unstall._config.devices import check_device

    check_device(value)


def _check_group(name: str, value: Any) -> None:
    import torch.distributed as dist

    if not (dist.is_available() and isinstance(value, dist.ProcessGroup)):
        raise ValueError(
            f"{name} should be a ProcessGroup that this rank belongs to, such as mesh.get_group('dp'), "
            f"but got {name}={value!r}"
        )


def _whole_number(minimum: int, allow_float: bool = False) -> Callable[[str, Any], None]:
    return lambda name, value: check_whole_number(name, value, minimum=minimum, allow_float=allow_float)


# The rows are in the order of their checks.
OPTIONS = (
    Option("mode", "shared", choices=("shared", "torch"), setting="torch_mode", convert=lambda mode: mode == "torch"),
    Option("on_error", "raise", choices=("raise", "skip", "replace"), setting="on_error"),
    Option("backend", "local", choices=("local", "ray")),
    Option("resume", "state", choices=("state", "replay"), setting="resume"),
    Option("uneven", None, choices=("stop", "repeat", "allow"), setting="uneven"),
    Option("snapshot_every_n_steps", None, check=_whole_number(minimum=1), setting="snapshot_every", convert=int),
    Option("process_group", None, check=_check_group, setting="process_group"),
    Option("threads_per_worker", 1, check=_whole_number(minimum=1), setting="threads", convert=int),
    Option("steps_per_epoch", None, check=_whole_number(minimum=1)),
    Option(
        "max_buffer_bytes",
        None,
        check=_whole_number(minimum=1, allow_float=True),
        setting="max_buffer_bytes",
        convert=int,
    ),
    Option("max_errors", None, check=_whole_number(minimum=0, allow_float=True), setting="max_errors", convert=int),
    Option("fuse", True, check=_check_flag, setting="fuse"),
    Option(
        "image_cache_bytes",
        0,
        check=_whole_number(minimum=0, allow_float=True),
        setting="image_cache_bytes",
        convert=int,
    ),
    # No setting depends on the device. Each epoch asks for a transfer to it, which checks a new one.
    Option("device", None, check=_check_device, is_watched=False),
    # It is checked together with `backend`, and the two make the one setting `ray`.
    Option("ray_options", None),
)


def check_option(option: Option, value: Any) -> None:
    """Raise if the value is wrong for this option, whatever the others are."""
    if option.is_unset(value):
        return
    if option.choices:
        check_choice(option.name, value, option.choices)
    if option.check is not None:
        option.check(option.name, value)


def with_option_defaults(loader_class: _Class) -> _Class:
    """A class decorator that makes each option's default an attribute of the class.

    A loader that was made from the attributes of one of torch's has not run the constructor, and relies on these.
    """
    for option in OPTIONS:
        setattr(loader_class, option.name, option.default)
    return loader_class


def assign_options(loader: Any, arguments: Mapping[str, Any]) -> None:
    """Store each option on a loader, from its constructor's arguments by name."""
    for option in OPTIONS:
        # A real assignment, not a write to vars(), because Lightning records a loader's assignments.
        setattr(loader, option.name, arguments[option.name])


def read_option_settings(loader: Any) -> dict[str, Any]:
    """The fields of `Settings` that come straight from one option each."""
    fields = {}
    for option in OPTIONS:
        if option.setting is None:
            continue
        value = getattr(loader, option.name)
        if option.convert is not None and not option.is_unset(value):
            value = option.convert(value)
        fields[option.setting] = value
    return fields
