"""A finding, and when a wait deserves one."""

from dataclasses import dataclass
from typing import Literal

from unstall._doctor import words
from unstall._doctor.measures import Measures
from unstall._util.package import public

Kind = Literal[
    "epoch-start",
    "io-bound",
    "cpu-bound",
    "stragglers",
    "slow-collate",
    "slow-sampler",
    "memory-copy",
    "oversubscribed",
    "short-epoch",
    "same-shuffle",
    "duplicate-stream",
]

LEAST_SHARE = 0.1  # of the loop's time: a smaller gain is lost among the differences between two runs
_LEAST_SHARE_OF_RUN = 0.02  # a validation loader may wait a good deal, and still be seldom used
_LEAST_SECONDS = 0.15  # a busy machine loses this much at any moment
_WORTH_NAMING = 1.05


@public
@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a loader.

    Attributes:
        kind: Such as ``"io-bound"``.
        evidence: What was measured.
        advice: What to change, the best change first.
        seconds_lost: The wait that it has caused; 0 if it costs something other than time.
        predicted_rate: The steps per second to expect from the first advice, where that can be estimated.
    """

    kind: Kind
    evidence: str
    advice: str
    seconds_lost: float = 0.0
    predicted_rate: float | None = None


def matters(measures: Measures, seconds: float) -> bool:
    run = measures.stats.steps.span - measures.first_start
    return seconds >= max(_LEAST_SECONDS, LEAST_SHARE * measures.steady, _LEAST_SHARE_OF_RUN * run)


@dataclass(frozen=True)
class Advice:
    change: str
    rate: float | None = None
    otherwise: str = ""
    condition: str = ""  # on which the rate depends


def slow(measures: Measures, kind: Kind, seconds: float, evidence: list[str], advice: Advice) -> Finding:
    rate, gain = advice.rate, ""
    if rate is not None and rate >= _WORTH_NAMING * measures.rate:
        gain = f"Expect about {words.number(rate)} steps/s{advice.condition}, up from {words.number(measures.rate)}."
    sentences = filter(None, [advice.change, gain, advice.otherwise])
    return Finding(kind, " ".join(filter(None, evidence)), " ".join(sentences), seconds, rate)


def pass_method(measures: Measures) -> str:
    """The user's method that begins each pass."""
    setup = measures.setup
    return f"{setup.dataset if setup.iterable else setup.sampler}.__iter__"


def use(measures: Measures, arguments: str) -> str:
    """How to begin the advice to give unstall's loader these arguments."""
    return f"Use unstall.DataLoader with {arguments}" if measures.setup.kind == "torch" else f"Set {arguments}"
