"""One walk over everything that a dataset can reach, which digests it and notes what is special.

Digests can be compared only within one process: some objects enter by their identity.
"""

import os
import sys
from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._watch.visits import VISITS
from unstall._watch.walk import Survey, Walk

# Each is a module and its function that gives a setting, which only the library's inner code reads.
_LIBRARY_MODES = (
    ("monai.data.meta_obj", "get_track_meta"),
    ("sklearn", "get_config"),
    ("torchvision", "get_image_backend"),
    ("torchvision.tv_tensors._torch_function_helpers", "_must_return_subclass"),
)


def survey_trainer(roots: list[Any], budget: float, hashing: bool = True, forks: bool = True) -> Survey:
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
        np.geterr(),
        # Importing a library counts as a change too, which costs one restart.
        [getattr(sys.modules.get(module), getter, tuple)() for module, getter in _LIBRARY_MODES],
    )


def survey_worker(roots: list[Any], budget: float, hashing: bool, baseline: Survey | None = None) -> Survey:
    """Survey a worker's copy. Handles that were opened since the baseline are passed over."""
    return Walk(budget, hashing, in_worker=True, baseline=baseline).run(roots, VISITS)


def survey_holdings(roots: list[Any]) -> Survey:
    """A quick look for generators, handles and shared memory. Its digest means nothing."""
    return Walk(0.0, False, in_worker=True, reads_installed_code=False).run(roots, VISITS)


def survey_data(roots: list[Any], budget: float, baseline: Survey | None = None) -> Survey:
    """As `survey_worker`, but generators too may come and go."""
    return Walk(budget, True, in_worker=True, baseline=baseline, skips_generators=True).run(roots, VISITS)
