"""The look-ahead policy: what shared workers load beyond the batches that the real sampler has asked for.

The real sampler is read only when torch would read it. Whatever lies further ahead is a cache: it is delivered only if
the sampler then asks for it, so a wrong choice here costs time and never changes a batch.
"""

import enum
from typing import NamedTuple

# Prefetched samples serve no batch until nearly all are loaded, and in longer passes the boundary hardly counts.
_MAX_BATCHES_FOR_SAMPLE_PREFETCH = 16
# While samples are prefetched, one pass in this many checks whether the order could be predicted after all.
_PREDICTION_RETRY_PASSES = 16


class LookAhead(enum.Enum):
    """How far loading runs ahead of the real sampler."""

    NOTHING = enum.auto()
    REST_OF_PASS = enum.auto()  # predicted batches, up to the end of this pass
    NEXT_PASS = enum.auto()  # predicted batches, on into the next pass
    NEXT_PASS_SAMPLES = enum.auto()  # after this pass, the samples of the next one in any order


class LookAheadFacts(NamedTuple):
    """All that the policy decides from, at one moment of a pass."""

    can_predict: bool  # a copy of the sampler can give its order
    trusts_prediction: bool  # the latest prediction of a new pass was right, or would have been
    is_dataset_live: bool  # workers see its changes at once, as they do with shared memory
    may_load_next_pass: bool  # its workers are there or can be started, and nothing speaks against loading in vain
    is_repeat: bool  # the user has reseeded, so that this pass repeats an earlier one
    shuffled_batches: int  # the length of a pass that only shuffles a known set of indices, and 0 for any other
    suits_sample_prefetch: bool  # samples are worth loading apart, and the workers have idle time


def choose_look_ahead(facts: LookAheadFacts) -> LookAhead:
    """Choose what to load ahead. The answer can change during a pass, as the facts do."""
    if facts.is_dataset_live:
        return LookAhead.NOTHING
    if facts.may_load_next_pass and not facts.trusts_prediction and _can_prefetch_samples(facts):
        return LookAhead.NEXT_PASS_SAMPLES
    if not facts.can_predict:
        return LookAhead.NOTHING
    if facts.may_load_next_pass and facts.trusts_prediction:
        return LookAhead.NEXT_PASS
    return LookAhead.REST_OF_PASS


def _can_prefetch_samples(facts: LookAheadFacts) -> bool:
    """A plain shuffle seeds each sample by its index, so its samples are known even when their order is not."""
    is_short_shuffle = 0 < facts.shuffled_batches <= _MAX_BATCHES_FOR_SAMPLE_PREFETCH
    return is_short_shuffle and facts.suits_sample_prefetch and not facts.is_repeat


def can_skip_prediction(look_ahead: LookAhead, *, sampler_has_ended: bool, pass_number: int) -> bool:
    """Return whether a pass that is beginning can prefetch samples without a predictor, which would shuffle again.

    It can if the real sampler has already given the whole pass. Now and then a predictor is made all the same, to see
    whether it would have been right.
    """
    is_retry = pass_number % _PREDICTION_RETRY_PASSES == 0
    return look_ahead is LookAhead.NEXT_PASS_SAMPLES and sampler_has_ended and not is_retry
