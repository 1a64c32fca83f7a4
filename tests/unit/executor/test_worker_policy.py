"""How workers are seeded, given work, kept and replaced, for each kind of loader and dataset."""

import dataclasses

import pytest

from unstall._executor.worker_policy import Assignment, DatasetFacts, Seeding, WorkerPolicy, choose_worker_policy

from fakes import make_settings

DEFAULT = WorkerPolicy(
    seeding=Seeding.PER_SAMPLE,
    assignment=Assignment.ANY_WORKER,
    splits_batches=True,
    threads=1,
    keeps_workers=True,
    why_not_keep=None,
    keeps_state=False,
    replaces_dead_workers=True,
    keeps_noise_fixed=False,
)
AS_TORCH = {
    "seeding": Seeding.PER_WORKER,
    "assignment": Assignment.ROUND_ROBIN,
    "splits_batches": False,
    "replaces_dead_workers": False,
}
WHOLE = {"splits_batches": False}
FIXED_NOISE = {"stores_generator": True, "is_unshuffled": True}
UNCHECKABLE = {"why_changes_may_be_missed": "it is too large"}


def restarts(reason):
    return {"keeps_workers": False, "why_not_keep": reason}


ANEW = restarts("workers start anew in torch's mode")
NOT_PERSISTENT = restarts("persistent_workers is False")

# The settings, the facts and the policy, each as it differs from the default.
CASES = {
    "default": ({}, {}, {}),
    "threads": ({"threads": 3}, {}, {"threads": 3}),
    "persistent": ({"persistent": True}, {}, {"keeps_state": True}),
    "not persistent": ({"persistent": False}, {}, NOT_PERSISTENT),
    "uncheckable": ({}, UNCHECKABLE, restarts("it is too large")),
    "uncheckable and persistent": ({"persistent": True}, UNCHECKABLE, {"keeps_state": True}),
    "uncheckable and not persistent": ({"persistent": False}, UNCHECKABLE, NOT_PERSISTENT),
    "torch's mode": ({"torch_mode": True}, {}, AS_TORCH | ANEW),
    "torch's mode, persistent": ({"torch_mode": True, "persistent": True}, {}, AS_TORCH | {"keeps_state": True}),
    "torch's mode, not persistent": ({"torch_mode": True, "persistent": False}, {}, AS_TORCH | NOT_PERSISTENT),
    "torch's mode needs no other reason": ({"torch_mode": True}, FIXED_NOISE, AS_TORCH | ANEW),
    "stream": (
        {"iterable": True},
        {},
        AS_TORCH | ANEW | {"why_not_keep": "each pass over an IterableDataset has new workers"},
    ),
    "shuffled, with a generator": ({}, {"stores_generator": True}, {}),
    "unshuffled, without a generator": ({}, {"is_unshuffled": True}, {}),
    "fixed noise": ({}, FIXED_NOISE, AS_TORCH | ANEW | {"keeps_noise_fixed": True}),
    "fixed noise has no threads": ({"threads": 3}, FIXED_NOISE, AS_TORCH | ANEW | {"keeps_noise_fixed": True}),
    "unbatched": ({"batched": False}, {}, WHOLE),
    "cannot be split": ({}, {"can_split": False}, WHOLE),
    "takes batches": ({}, {"takes_batches": True}, {}),
    "skips bad samples": ({"on_error": "skip"}, {}, {}),
    "takes batches, and skips": ({"on_error": "skip"}, {"takes_batches": True}, WHOLE),
    "takes batches, and replaces": ({"on_error": "replace"}, {"takes_batches": True}, WHOLE),
}


@pytest.mark.parametrize(("settings", "facts", "expected"), CASES.values(), ids=CASES)
def test_the_policy_follows_from_the_settings_and_the_facts(settings, facts, expected):
    policy = choose_worker_policy(make_settings(**settings), DatasetFacts(can_split=True)._replace(**facts))
    assert policy == dataclasses.replace(DEFAULT, **expected)
