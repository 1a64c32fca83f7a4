"""The table from field to key covers every record, and a state survives encoding."""

import typing

import pytest

from unstall._iterator.state_format import _KEYS, LoaderShape, SavedState, decode_state, encode_state
from unstall._sampling.history import SavedHistory
from unstall._sampling.position import Position, SamplerSnapshot, WorkerStates
from unstall._transport.worker_state import CopyState, ReplayCheck, StreamSnapshot, WorkerState
from unstall._util import typed_json

# No field has its default, so one that was not saved would show.
STREAM = WorkerState(
    *("g", "s", "p", "spent", 3, 1, "t"),
    snapshot=StreamSnapshot(2, "d", "i", "g", 17),
    checks=(ReplayCheck(0, 18, "b", "a", "t"),),
    collates="late",
    has_own_state=True,
    loss="l",
)
FULL = SavedState(
    shape=LoaderShape(False, 12, 3, 4, 2, "RandomSampler", ("torch",)),
    history=SavedHistory(2, 5, 6, ((7, 0, (1,)),), (8,), ((0, 1),), (19,), 1),
    generators={"own": (1, 2)},
    epochs=(3,),
    position=Position(
        *(1, 2, 3, 4, 5, (6,), {"a": 7}, {"b": 8}, 9, 10, True, (11,), (0, 12)),
        *("s", SamplerSnapshot(1, "s", "i", "r"), 20, True, True),
    ),
    worker_states=WorkerStates(1, 2, 13, 1, (STREAM, None)),
    pass_number=14,
    steps=15,
    saved_by=(1, 16),
    sampler_state="s",
    dataset_state="d",
    copy_states=(CopyState(1, "c", True),),
    copies_of=(1, 2),
    problems=("p",),
    replicas=2,
    main_generators="m",
    shuffle_seeds=21,
)


def records_in(annotation):
    """The named tuples that a value of this type can hold, at any depth."""
    if hasattr(annotation, "_fields"):
        yield annotation
        parts = typing.get_type_hints(annotation).values()
    else:
        parts = typing.get_args(annotation)
    for part in parts:
        yield from records_in(part)


def test_the_table_has_every_record_that_a_state_can_hold():
    assert set(_KEYS) == set(records_in(SavedState))


@pytest.mark.parametrize("record", _KEYS)
def test_each_field_has_a_key_of_its_own(record):
    assert tuple(_KEYS[record]) == record._fields
    assert len(set(_KEYS[record].values())) == len(record._fields)


def test_the_keys_are_those_of_released_versions():
    _, _, text = encode_state(FULL)["content"].partition(" ")
    saved = typed_json.read(text)
    assert " ".join(saved) == (
        "shape past generators epochs position bookmarks wrap steps saver "
        "sampler_state dataset_state copy_states copies_of problems replicas main_generators shuffle_seeds"
    )
    assert " ".join(saved["shape"]) == "iterable dataset_length batches batch_size world_size sampler generators"
    assert " ".join(saved["past"]) == "laps first_seed kept_seed seen own_seeds groups shuffles repeats"
    assert " ".join(saved["position"]) == (
        "number delivered base_seed drawn_seed pipe_seed epochs at_iter at_first shuffle_seed read ended waiting proof "
        "sampler_state sampler_snapshot dealt is_repeat others_go_on"
    )
    assert " ".join(saved["position"]["sampler_snapshot"]) == "read sampler iterator reader"
    assert " ".join(saved["copy_states"][0]) == "worker state is_stale"
    assert " ".join(saved["bookmarks"]) == "rank workers base_seed turn marks"
    mark = saved["bookmarks"]["marks"][0]
    assert " ".join(mark) == (
        "generators stream trouble stage batches errors attributes snapshot checks collates has_own_state loss"
    )
    assert " ".join(mark["snapshot"]) == "batches dataset iterator generators next_digest"
    assert " ".join(mark["checks"][0]) == "batch digest before after attributes"


def test_each_rank_reads_its_own_key_of_a_merged_state():
    merged = encode_state(FULL._replace(steps=1), rank=1) | encode_state(FULL._replace(steps=0), rank=0)
    assert [decode_state(merged, rank).steps for rank in range(3)] == [0, 1, 0]


@pytest.mark.parametrize("saved", [FULL, FULL._replace(position=None, worker_states=None, saved_by=None)])
def test_a_state_decodes_to_the_same_records(saved):
    assert repr(decode_state(encode_state(saved))) == repr(saved)  # == would take a plain tuple for a record


def test_a_changed_state_is_refused():
    state = encode_state(FULL)
    state["content"] = state["content"].replace('"steps",15', '"steps",16')
    with pytest.raises(ValueError, match="has changed since it was saved"):
        decode_state(state)
