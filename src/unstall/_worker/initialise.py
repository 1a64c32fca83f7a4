"""Runs ``worker_init_fn``, and notices when its work should not outlast the epoch."""

import re

from unstall._protocol.messages import Brief, Job
from unstall._watch.survey import survey_data, survey_worker
from unstall._watch.walk import Survey

_DRAWS = re.compile("rand(?!om$)|shuffle|permut|choice|sample$|integers|uniform|normal|uuid")
_SEEDS = re.compile("seed|random|rng|^time")
_SMALLEST_LIKE_A_SEED = 1 << 16


def initialise(job: Job, brief: Brief, worker_id: int) -> bool:
    """Returns True if it may have stored something random in the dataset, which torch would renew at each epoch."""
    if job.worker_init_fn is None:
        return False
    before, draws, roots = None, False, [job.dataset, job.collate_fn]
    if brief.shared and brief.verify and not brief.keeps_state:
        names = survey_worker([job.worker_init_fn], brief.survey_budget, False).names
        draws = any(map(_DRAWS.search, names))
        if draws or any(map(_SEEDS.search, names)):
            before = survey_data(roots, brief.survey_budget)
    job.worker_init_fn(worker_id)
    if before is None:
        return False
    after = survey_data(roots, brief.survey_budget, before)
    if draws:
        return after.digest != before.digest
    # Most such functions seed the generators and store only the worker's id.
    return after.bulk != before.bulk or not _chance_values(after) <= _chance_values(before)


def _chance_values(survey: Survey) -> set[int | float]:
    values = (value for token in survey.tokens for value in (token if type(token) is tuple else (token,)))
    return {one for one in values if type(one) is float or (type(one) is int and abs(one) >= _SMALLEST_LIKE_A_SEED)}
