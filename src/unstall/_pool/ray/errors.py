"""Explains failures that come of a worker being on another machine, and says what to do about them.

In each function, `node` is the name of that machine, as a message should give it.
"""

import os

from unstall._transport.failure import Failure
from unstall._transport.messages import Done, Started

SHORTAGE_ADVICE = (
    " Use fewer workers, ask for less in ray_options (num_cpus may be a fraction), close loaders that are not in use, "
    "or add nodes. To wait for a cluster that grows by itself, give the loader a timeout=."
)
_RUNS_ON = "This worker runs on"  # each explanation begins like this
_FILE_ADVICE = "Every node must see the data at the same path, as on a shared file system."


def explain_started(started: Started, node: str) -> Started:
    """Add advice to a worker's failure to start, if the node seems to lack a file or a module."""
    if started.failure is None:
        return started
    failure = _explain_file_error(started.failure, node)
    if isinstance(failure.rebuild(), ImportError | AttributeError):
        failure = _with_explanation(
            failure,
            f"{_RUNS_ON} {node}, which must be able to import the modules that define the dataset, in the main "
            "process's versions. Install them there, or send them with ray.init(runtime_env={'working_dir': '.'}).",
        )
    return started._replace(failure=failure)


def explain_done(done: Done, node: str) -> Done:
    """Add advice to those of a task's failures that come of a file which could not be opened.

    A file that only the node lacks is no bad sample: skipping it would make batches depend on who loads them. So it
    fails its whole batch.
    """
    if done.bad is None and not any(isinstance(outcome, Failure) for outcome in done.outcomes):
        return done
    outcomes = list(done.outcomes)
    for position, outcome in enumerate(outcomes):
        if isinstance(outcome, Failure):
            outcomes[position] = _explain_file_error(outcome, node)
    bad = {}
    for position, bad_samples in (done.bad or {}).items():
        explained = [(key, _explain_file_error(failure, node)) for key, failure in bad_samples]
        fatal = [failure for _, failure in explained if failure.fatal]
        if fatal:
            outcomes[position] = fatal[0]
        else:
            bad[position] = explained
    return done._replace(outcomes=outcomes, bad=bad or None)


def _explain_file_error(failure: Failure, node: str) -> Failure:
    """Name the node in a failure to open a file, and make the failure fatal if the main process can read the file."""
    if _RUNS_ON in failure.context:  # it was explained before, and then went back to a worker to be collated
        return failure
    error = failure.rebuild()
    if not isinstance(error, FileNotFoundError | PermissionError):
        return failure
    names_a_file = isinstance(error.filename, str | bytes | os.PathLike)
    if names_a_file and os.access(error.filename, os.R_OK):
        text = f"{_RUNS_ON} {node}, which cannot read {error.filename!r}, though the main process can. {_FILE_ADVICE}"
        return _with_explanation(failure, text)._replace(fatal=True)
    return _with_explanation(failure, f"{_RUNS_ON} {node}. {_FILE_ADVICE}")


def _with_explanation(failure: Failure, text: str) -> Failure:
    return failure._replace(context=f"{failure.context}\n{text}")
