"""Failures that come of a worker being on another machine, and what to do about them."""

import os

from unstall._transport.failure import Failure
from unstall._transport.messages import Done, Started

SHORTAGE = (
    " Use fewer workers, ask for less in ray_options (num_cpus may be a fraction), close loaders that are not in use, "
    "or add nodes. To wait for a cluster that grows by itself, give the loader a timeout=."
)


def explain_start(started: Started, where: str) -> Started:
    if started.failure is None:
        return started
    failure = _explain(started.failure, where)
    if isinstance(failure.rebuild(), ImportError | AttributeError):
        failure = _add(
            failure,
            f"This worker runs on {where}, which must be able to import the modules that define the dataset, in the "
            "trainer's versions. Install them there, or send them with ray.init(runtime_env={'working_dir': '.'}).",
        )
    return started._replace(failure=failure)


def explain(done: Done, where: str) -> Done:
    """A file that only the node lacks is no bad sample: skipping it would make batches depend on who loads them."""
    if done.bad is None and not any(isinstance(outcome, Failure) for outcome in done.outcomes):
        return done
    outcomes = [_explain(outcome, where) if isinstance(outcome, Failure) else outcome for outcome in done.outcomes]
    bad = {}
    for place, samples in (done.bad or {}).items():
        samples = [(key, _explain(failure, where)) for key, failure in samples]
        if fatal := [failure for _, failure in samples if failure.fatal]:
            outcomes[place] = fatal[0]
        else:
            bad[place] = samples
    return done._replace(outcomes=outcomes, bad=bad or None)


def _explain(failure: Failure, where: str) -> Failure:
    if "This worker runs on" in failure.context:  # it has been here before, and gone back to be collated
        return failure
    error = failure.rebuild()
    if not isinstance(error, FileNotFoundError | PermissionError):
        return failure
    remedy = "Every node must see the data at the same path, as on a shared file system."
    if isinstance(error.filename, str | bytes | os.PathLike) and os.access(error.filename, os.R_OK):
        text = f"This worker runs on {where}, which cannot read {error.filename!r}, though the trainer can. {remedy}"
        return _add(failure, text)._replace(fatal=True)
    return _add(failure, f"This worker runs on {where}. {remedy}")


def _add(failure: Failure, text: str) -> Failure:
    return failure._replace(context=f"{failure.context}\n{text}")
