"""A worker refuses to begin another attempt once its copy of the dataset has changed."""

import pytest

from unstall._inspect.shallow import FORKED_LIMITS, fingerprint_shallow
from unstall._transport.memory import Block
from unstall._transport.messages import BatchSpec, Collate, LoadBatches
from unstall._worker.change_check import ChangeCheck

from unit.worker.messages import make_config, make_header

BLOCK = Block(0, 4096)
SPEC = BatchSpec(0, 0, [0, 1])


def load(attempt, early=False):
    return LoadBatches(1, BLOCK, make_header(attempt, early=early), [SPEC])


def collate(attempt):
    return Collate(1, BLOCK, make_header(attempt), SPEC, [], [], 0)


def check_in_attempt(attempt, dataset, **options):
    config = make_config(**options)
    baseline = fingerprint_shallow([dataset], FORKED_LIMITS, hashing=True)
    check = ChangeCheck({"dataset": dataset}, config, baseline, init_may_differ=False)
    assert check.admit(load(attempt))
    return check


@pytest.fixture
def dataset():
    return [{"label": 0}, {"label": 1}]


def test_an_unchanged_dataset_goes_on_to_the_next_attempt(dataset):
    check = check_in_attempt(0, dataset)
    assert check.must_verify(load(1))
    assert check.admit(load(1))
    assert check.attempt == 1


def test_a_change_is_allowed_until_the_attempt_ends(dataset):
    check = check_in_attempt(0, dataset)
    dataset[1]["label"] = 7
    assert not check.must_verify(load(0))
    assert check.admit(load(0))
    assert not check.admit(load(1))
    assert check.attempt == 0


def test_undoing_a_change_that_was_seen_does_not_help(dataset):
    check = check_in_attempt(0, dataset)
    dataset[1]["label"] = 7
    assert not check.admit(load(1))
    dataset[1]["label"] = 1
    assert not check.admit(load(1))


def test_an_earlier_attempt_may_be_collated_but_not_loaded(dataset):
    check = check_in_attempt(5, dataset)
    dataset[1]["label"] = 7
    assert check.admit(collate(4))
    assert check.attempt == 5
    assert not check.admit(load(4))
    assert not check.admit(collate(6))


def test_a_worker_that_keeps_its_state_refuses_only_a_pass_that_has_not_begun(dataset):
    check = check_in_attempt(0, dataset, keeps_state=True)
    dataset[1]["label"] = 7
    assert not check.admit(load(1, early=True))
    assert check.admit(load(1))


def test_nothing_is_refused_without_the_check(dataset):
    check = check_in_attempt(0, dataset, checks_for_changes=False)
    dataset[1]["label"] = 7
    assert check.admit(load(1))
    assert check.attempt == 1
