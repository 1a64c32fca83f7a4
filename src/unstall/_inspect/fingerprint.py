"""The entry points of change detection. Each walks over everything that some objects can reach.

Digests can be compared only within one process, since some objects enter by their identity. ``walk`` explains the
budget and the options.
"""

import decimal
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from unstall import _torch
from unstall._inspect.children import attributes_of
from unstall._inspect.visits import VISITS
from unstall._inspect.walk import Fingerprint, Walk

# A longer list is data, and not a list of special values to test for.
_MAX_MARKER_LIST_LENGTH = 256
_DRAFT_DATA_SECONDS = 1e-3
# Each is a module and its function that gives a setting, which only the library's inner code reads.
_LIBRARY_MODE_GETTERS = (
    ("monai.data.meta_obj", "get_track_meta"),
    ("sklearn", "get_config"),
    ("torchvision", "get_image_backend"),
    ("torchvision.tv_tensors._torch_function_helpers", "_must_return_subclass"),
)


def fingerprint_main(
    roots: list[Any], budget: float, hashing: bool = True, forks: bool = True, allows_draft: bool = False
) -> Fingerprint:
    """Fingerprint the user's objects in the main process, with the settings that a new worker would inherit.

    With `allows_draft`, it passes over data that would take more than a few milliseconds.
    The result's `objects` is empty, or data that the user replaces would stay in memory.
    """
    inherited = _inherited_settings()
    walk_class = _DraftWalk if allows_draft else Walk
    walk = walk_class(budget, hashing=hashing, forks=forks, reads_library_settings=True)
    fingerprint = walk.run([*roots, *inherited], VISITS)
    fingerprint.objects.clear()
    return fingerprint


class _DraftWalk(Walk):
    """The walk of one call of `fingerprint_main` that allows a draft."""

    _data_seconds = 0.0

    def passes_over(self, seconds: float) -> bool:
        self._data_seconds += seconds
        if self._data_seconds <= _DRAFT_DATA_SECONDS:
            return False
        self.fingerprint.passed_over_seconds += seconds
        return True


def fingerprint_worker(roots: list[Any], budget: float, hashing: bool) -> Fingerprint:
    """Fingerprint a copy of the user's objects, where using a handle is no change. It enters long containers."""
    return Walk(budget, hashing=hashing, in_worker=True).run(roots, VISITS)


def scan_contents(roots: list[Any]) -> Fingerprint:
    """Look quickly for generators, handles and shared memory. The result's digest means nothing."""
    return Walk(0.0, hashing=False, in_worker=True, reads_installed_code=False).run(roots, VISITS)


def reachable_values(root: Any) -> list[Any]:
    """The objects that `root` can reach, and the numbers and strings in its attributes, globals, dicts and short lists.

    A dataset's attributes count, but are not entered: they hold the samples.
    """
    walk = _ValueWalk()
    objects = walk.run([root], VISITS).objects.values()
    values = [*objects, *walk.named_values]
    for value in objects:
        if type(value) in (list, tuple, set, frozenset) and len(value) <= _MAX_MARKER_LIST_LENGTH:
            values.extend(value)
    return values


class _ValueWalk(Walk):
    """The walk of one call of `reachable_values`. It collects the value of each attribute, global and dict entry."""

    def __init__(self) -> None:
        super().__init__(0.0, hashing=False, in_worker=True, reads_library_settings=True)
        self.named_values: list[Any] = []

    def add(self, value: Any) -> None:
        if Dataset in type(value).__mro__:
            self.named_values += attributes_of(value).values()
            value = type(value)
        super().add(value)

    def add_entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        entries = list(entries)
        self.named_values += [value for _, value in entries]
        super().add_entries(owner, entries)


def _inherited_settings() -> list[Any]:
    """What a new worker would take from this process, other than the user's objects."""
    try:
        working_folder = os.getcwd()
    except OSError:
        working_folder = None
    environment = getattr(os.environ, "_data", os.environ)  # decoding it takes ten times as long
    return [
        hash(frozenset(environment.items())),
        working_folder,
        torch.get_default_dtype(),
        _torch.added_collators(),
        hash(tuple(map(str, sys.path))),
    ]


def thread_modes() -> tuple[object, ...]:
    """The settings of libraries that change what code computes, and that a fork of this thread would keep.

    The result is good only for comparing with an earlier one.
    """
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        _cpu_autocast_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        _default_device(),
        _torch.global_forward_hooks(),
        torch.backends.mkldnn.enabled,
        _cpu_matmul_precision(),
        np.geterr(),
        # A sample may hold text that was made from numbers.
        np.get_printoptions(),
        _torch.print_options(),
        (decimal.getcontext().prec, decimal.getcontext().rounding),
        getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False),
        _library_modes(),
    )


def _cpu_autocast_dtype() -> torch.dtype | None:
    if not torch.is_autocast_enabled("cpu"):
        return None
    return torch.get_autocast_dtype("cpu")


def _default_device() -> torch.device | None:
    if not _torch.has_default_device():
        return None
    return torch.get_default_device()


def _cpu_matmul_precision() -> str:
    """Since torch 2.9 each backend has its own precision, and the older function raises if they differ."""
    backend = getattr(torch.backends.mkldnn, "matmul", None)
    if backend is None:
        return torch.get_float32_matmul_precision()
    return str(backend.fp32_precision)


def _library_modes() -> list[object]:
    """A library that is not loaded gives ``()``. So importing one counts as a change, which costs one restart."""
    modes: list[object] = []
    for module, getter_name in _LIBRARY_MODE_GETTERS:
        getter = getattr(sys.modules.get(module), getter_name, tuple)
        modes.append(getter())
    return modes
