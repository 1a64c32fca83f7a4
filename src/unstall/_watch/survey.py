"""One walk over everything that a dataset can reach, which digests it and notes what is special.

Digests can be compared only within one process: some objects enter by their identity.
"""

import os
from typing import Any

import torch

from unstall._watch.visits import VISITS
from unstall._watch.walk import Survey, Walk


def survey_trainer(roots: list[Any], budget: float, hashing: bool = True) -> Survey:
    """Survey the trainer's dataset, with the surroundings that a new worker would inherit."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    environment = getattr(os.environ, "_data", os.environ)  # decoding it takes ten times as long
    surroundings = [hash(frozenset(environment.items())), folder, torch.get_default_dtype()]
    found = Walk(budget, hashing).run([*roots, *surroundings], VISITS)
    found.objects.clear()  # or data that the user replaces would stay in memory
    found.tokens.clear()
    return found


def survey_worker(roots: list[Any], budget: float, hashing: bool, baseline: Survey | None = None) -> Survey:
    """Survey a worker's copy. Handles that were opened since the baseline are passed over."""
    return Walk(budget, hashing, in_worker=True, baseline=baseline).run(roots, VISITS)


def survey_holdings(roots: list[Any]) -> Survey:
    """A quick look for generators, handles and shared memory. Its digest means nothing."""
    return Walk(0.0, False, in_worker=True, reads_installed_code=False).run(roots, VISITS)


def survey_data(roots: list[Any], budget: float, baseline: Survey | None = None) -> Survey:
    """As `survey_worker`, but generators too may come and go."""
    return Walk(budget, True, in_worker=True, baseline=baseline, skips_generators=True).run(roots, VISITS)
