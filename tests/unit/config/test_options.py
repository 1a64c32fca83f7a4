"""The table of added options agrees with the loader, and drives its defaults, checks and settings."""

import inspect
import operator

import pytest
from torch.utils import data

import unstall
from unstall._config.arguments import read_settings, read_watched_attributes
from unstall._config.options import OPTIONS
from unstall._config.settings import Settings

DEFAULTS = {option.name: option.default for option in OPTIONS}
CHOSEN = {
    "mode": "torch",
    "on_error": "skip",
    "backend": "ray",
    "steps_per_epoch": 7,
    "max_buffer_bytes": 2e9,
    "max_errors": 3.0,
    "device": "cpu",
    "ray_options": {"num_cpus": 2},
}


def settings_of(**options):
    loader = unstall.DataLoader(range(8), **options)
    return read_settings(loader, loader.batch_sampler)


def test_the_table_has_each_keyword_that_torch_lacks_with_its_default():
    torchs = inspect.signature(data.DataLoader).parameters
    ours = inspect.signature(unstall.DataLoader).parameters
    assert {name: parameter.default for name, parameter in ours.items() if name not in torchs} == DEFAULTS


def test_each_option_is_documented():
    assert [name for name in DEFAULTS if f" {name}: " not in unstall.DataLoader.__doc__] == []


def test_each_setting_is_a_field():
    assert {option.setting for option in OPTIONS} - set(Settings._fields) == {None}


def test_a_loader_that_skipped_the_constructor_has_the_defaults():
    loader = unstall.DataLoader.__new__(unstall.DataLoader)
    assert {name: getattr(loader, name) for name in DEFAULTS} == DEFAULTS


def test_the_constructor_assigns_each_option_through_setattr():
    assigned = {}

    class Recording(unstall.DataLoader):
        def __setattr__(self, name, value):
            assigned[name] = value
            super().__setattr__(name, value)

    Recording(range(8), num_workers=1, **CHOSEN)
    assert {name: assigned[name] for name in DEFAULTS} == DEFAULTS | CHOSEN


@pytest.mark.parametrize("name", DEFAULTS)
def test_assigning_any_option_but_the_device_makes_the_settings_stale(name):
    loader = unstall.DataLoader(range(8))
    before = read_watched_attributes(loader)
    setattr(loader, name, object())
    is_unchanged = all(map(operator.is_, before, read_watched_attributes(loader)))
    assert is_unchanged == (name == "device")


def test_the_defaults_reach_the_settings():
    settings = settings_of()
    assert (settings.torch_mode, settings.on_error, settings.threads) == (False, "raise", 1)
    assert (settings.max_buffer_bytes, settings.max_errors, settings.ray_options) == (None, None, None)


def test_chosen_values_reach_the_settings_with_floats_as_integers():
    settings = settings_of(num_workers=1, **CHOSEN)
    assert (settings.torch_mode, settings.on_error, settings.ray_options) == (True, "skip", {"num_cpus": 2})
    assert (repr(settings.max_buffer_bytes), repr(settings.max_errors)) == ("2000000000", "3")
    assert settings_of(threads_per_worker=4).threads == 4


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("mode", None, "'shared' or 'torch'"),
        ("on_error", "ignore", "'raise', 'skip' or 'replace'"),
        ("backend", "dask", "'local' or 'ray'"),
        ("num_workers", "many", "a whole number, or 'auto'"),
        ("threads_per_worker", None, "a whole number of at least 1"),
        ("threads_per_worker", 2.0, "a whole number of at least 1"),
        ("steps_per_epoch", 0, "a whole number of at least 1"),
        ("max_buffer_bytes", 1.5, "a whole number of at least 1"),
        ("max_errors", -1, "a whole number of at least 0"),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value, expected):
    with pytest.raises(ValueError, match=name) as raised:
        unstall.DataLoader(range(8), **{name: value})
    assert str(raised.value) == f"{name} should be {expected}, but got {name}={value!r}"


def test_of_several_wrong_values_the_first_in_a_fixed_order_is_reported():
    names = ["mode", "on_error", "backend", "num_workers", "threads_per_worker", "steps_per_epoch"]
    names += ["max_buffer_bytes", "max_errors", "device", "ray_options"]
    for first, name in enumerate(names):
        with pytest.raises(ValueError, match=f"^{name}"):
            unstall.DataLoader(range(8), **dict.fromkeys(names[first:], "wrong"))
