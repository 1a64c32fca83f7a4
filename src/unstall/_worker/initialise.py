"""Runs ``worker_init_fn``, and notices when its work should not outlast the epoch."""

import re

from unstall._messages import Brief, Job
from unstall._watch.survey import survey_data, survey_worker

_CHANCE = re.compile("seed|rand|rng|shuffle|permut|choice|sample$|uniform|normal|uuid|^time")


def initialise(job: Job, brief: Brief, worker_id: int) -> bool:
    """Returns True if it may have stored something random in the dataset, which torch would renew at each epoch."""
    if job.worker_init_fn is None:
        return False
    before, roots = None, [job.dataset, job.collate_fn]
    if brief.shared and brief.verify and not brief.keeps_state:
        names = survey_worker([job.worker_init_fn], brief.survey_budget, False).names
        if any(map(_CHANCE.search, names)):
            before = survey_data(roots, brief.survey_budget)
    job.worker_init_fn(worker_id)
    return before is not None and survey_data(roots, brief.survey_budget, before).digest != before.digest
