"""One walk over everything that a dataset can reach, which digests it and notes what is special.

Digests can be compared only within one process: some objects enter by their identity.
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
from unstall._inspect.kinds import attributes_of
from unstall._inspect.visits import VISITS
from unstall._inspect.walk import Fingerprint, Walk

_LONGEST_MARKER_LIST = 256  # a longer list is data, not special values to test for
# Each is a module and its function that gives a setting, which only the library's inner code reads.
_LIBRARY_MODES = (
    ("monai.data.meta_obj", "get_track_meta"),
    ("sklearn", "get_config"),
    ("torchvision", "get_image_backend"),
    ("torchvision.tv_tensors._torch_function_helpers", "_must_return_subclass"),
)


def fingerprint_main(roots: list[Any], budget: float, hashing: bool = True, forks: bool = True) -> Fingerprint:
    """Survey the trainer's dataset, with the surroundings that a new worker would inherit."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    environment = getattr(os.environ, "_data", os.environ)  # decoding it takes ten times as long
    surroundings = [
        hash(frozenset(environment.items())),
        folder,
        torch.get_default_dtype(),
        _torch.added_collators(),
        hash(tuple(map(str, sys.path))),
    ]
    found = Walk(budget, hashing, forks=forks, reads_library_settings=True).run([*roots, *surroundings], VISITS)
    found.objects.clear()  # or data that the user replaces would stay in memory
    return found


def thread_modes() -> tuple[object, ...]:
    """Settings of libraries that change what code computes, and that a fork of this thread would keep."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        _torch.has_default_device() and torch.get_default_device(),
        _torch.global_forward_hooks(),
        torch.backends.mkldnn.enabled,
        _matmul_precision(),
        np.geterr(),
        # A sample may hold text that was made from numbers.
        np.get_printoptions(),
        _torch.print_options(),
        (decimal.getcontext().prec, decimal.getcontext().rounding),
        getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False),
        # Importing a library counts as a change too, which costs one restart.
        [getattr(sys.modules.get(module), getter, tuple)() for module, getter in _LIBRARY_MODES],
    )


def _matmul_precision() -> str:
    """The CPU's. Since torch 2.9 each backend has its own, and the older function raises if they differ."""
    backend = getattr(torch.backends.mkldnn, "matmul", None)
    return torch.get_float32_matmul_precision() if backend is None else str(backend.fp32_precision)


def fingerprint_worker(
    roots: list[Any], budget: float, hashing: bool, baseline: Fingerprint | None = None
) -> Fingerprint:
    """Survey a worker's copy. Handles that were opened since the baseline are passed over."""
    return Walk(budget, hashing, in_worker=True, baseline=baseline).run(roots, VISITS)


def scan_contents(roots: list[Any]) -> Fingerprint:
    """A quick look for generators, handles and shared memory. Its digest means nothing."""
    return Walk(0.0, False, in_worker=True, reads_installed_code=False).run(roots, VISITS)


def reachable_values(root: Any) -> list[Any]:
    """The objects that `root` can reach, and the numbers and strings in its names, dicts and short lists.

    A dataset's attributes count, but are not entered: they hold the samples.
    """
    walk = _ValueWalk(0.0, False, in_worker=True, reads_library_settings=True)
    objects = walk.run([root], VISITS).objects.values()
    lists = [one for one in objects if type(one) in (list, tuple, set, frozenset) and len(one) <= _LONGEST_MARKER_LIST]
    return [*objects, *walk.named, *(item for one in lists for item in one)]


class _ValueWalk(Walk):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.named: list[Any] = []

    def add(self, value: Any) -> None:
        if Dataset in type(value).__mro__:
            self.named += attributes_of(value).values()
            value = type(value)
        super().add(value)

    def entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        entries = list(entries)
        self.named += [value for _, value in entries]
        super().entries(owner, entries)


def fingerprint_data(roots: list[Any], budget: float, baseline: Fingerprint | None = None) -> Fingerprint:
    """As `fingerprint_worker`, but generators too may come and go."""
    return Walk(budget, True, in_worker=True, baseline=baseline, skips_generators=True).run(roots, VISITS)
