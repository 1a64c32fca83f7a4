"""What is loaded beyond the batches that the sampler has asked for."""

import pytest

from unstall._executor.scheduling.look_ahead import LookAhead, LookAheadFacts, can_skip_prediction, choose_look_ahead

SHORT_SHUFFLE = LookAheadFacts(
    can_predict=True,
    trusts_prediction=True,
    is_dataset_live=False,
    may_load_next_pass=True,
    is_repeat=False,
    shuffled_batches=8,
    suits_sample_prefetch=True,
)


@pytest.mark.parametrize(
    ("facts", "if_trusted", "after_a_miss"),
    [
        ({}, "NEXT_PASS", "NEXT_PASS_SAMPLES"),
        ({"shuffled_batches": 16}, "NEXT_PASS", "NEXT_PASS_SAMPLES"),
        ({"shuffled_batches": 17}, "NEXT_PASS", "REST_OF_PASS"),
        ({"shuffled_batches": 0}, "NEXT_PASS", "REST_OF_PASS"),
        ({"suits_sample_prefetch": False}, "NEXT_PASS", "REST_OF_PASS"),
        ({"is_repeat": True}, "NEXT_PASS", "REST_OF_PASS"),
        ({"may_load_next_pass": False}, "REST_OF_PASS", "REST_OF_PASS"),
        ({"is_dataset_live": True}, "NOTHING", "NOTHING"),
        ({"can_predict": False, "shuffled_batches": 0}, "NOTHING", "NOTHING"),
        ({"can_predict": False}, "NOTHING", "NEXT_PASS_SAMPLES"),
    ],
    ids=str,
)
def test_what_is_loaded_ahead(facts, if_trusted, after_a_miss):
    trusted = SHORT_SHUFFLE._replace(**facts)
    assert choose_look_ahead(trusted).name == if_trusted
    assert choose_look_ahead(trusted._replace(trusts_prediction=False)).name == after_a_miss


@pytest.mark.parametrize(
    ("look_ahead", "sampler_has_ended", "pass_number", "expected"),
    [
        (LookAhead.NEXT_PASS_SAMPLES, True, 3, True),
        (LookAhead.NEXT_PASS_SAMPLES, True, 17, True),
        (LookAhead.NEXT_PASS_SAMPLES, True, 16, False),
        (LookAhead.NEXT_PASS_SAMPLES, False, 3, False),
        (LookAhead.NEXT_PASS, True, 3, False),
        (LookAhead.REST_OF_PASS, True, 3, False),
    ],
)
def test_a_predictor_is_skipped_only_if_it_has_nothing_to_do(look_ahead, sampler_has_ended, pass_number, expected):
    assert can_skip_prediction(look_ahead, sampler_has_ended=sampler_has_ended, pass_number=pass_number) == expected
