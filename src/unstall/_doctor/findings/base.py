"""A finding, when a wait deserves one, and the phrases that several findings share."""

from dataclasses import dataclass
from typing import Literal

from unstall._doctor.formatting import number
from unstall._doctor.measures import Measures
from unstall._doctor.recording.records import FaultKind
from unstall._util.package import public

# These names are part of the doctor's JSON.
Kind = Literal[
    "epoch-start",
    "io-bound",
    "cpu-bound",
    "stragglers",
    "slow-collate",
    "slow-sampler",
    "memory-copy",
    "oversubscribed",
    FaultKind,
]

# A wait deserves a finding if it reaches all three.
MIN_LOOP_SHARE = 0.1  # a smaller gain is lost among the differences between two runs
_MIN_RUN_SHARE = 0.02  # a validation loader may wait a good deal, and still be seldom used
_MIN_SECONDS = 0.15  # a busy machine loses this much at any moment

_MIN_QUOTED_GAIN = 1.05  # times the present rate, for the advice to quote the rate to expect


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


@dataclass(frozen=True)
class Advice:
    """The parts from which `wait_finding` writes a finding's advice."""

    change: str  # the best one, in whole sentences
    rate: float | None = None  # the steps per second to expect from it
    otherwise: str = ""  # the next best, in whole sentences
    condition: str = ""  # a clause on which the rate depends, such as "if collation cost nothing"


def matters(measures: Measures, seconds: float) -> bool:
    """Whether a wait of so many seconds in all deserves a finding."""
    run_seconds = measures.stats.steps.run_seconds - measures.first_start_seconds
    return seconds >= max(_MIN_SECONDS, MIN_LOOP_SHARE * measures.steady_seconds, _MIN_RUN_SHARE * run_seconds)


def wait_finding(measures: Measures, kind: Kind, seconds_lost: float, evidence: list[str], advice: Advice) -> Finding:
    """Makes the finding for a wait. `evidence` is a list of sentences, of which some may be empty."""
    return Finding(
        kind,
        evidence=_join(evidence),
        advice=_join([advice.change, _expected_gain(measures, advice), advice.otherwise]),
        seconds_lost=seconds_lost,
        predicted_rate=advice.rate,
    )


def set_options(measures: Measures, option: str = "", workers: int = 0) -> str:
    """The start of a sentence that advises an option of unstall's loader, a number of workers, or both."""
    setup = measures.setup
    arguments = ", ".join(filter(None, [f"num_workers={workers}" if workers else "", option]))
    if setup.kind == "torch":
        return f"Use unstall.DataLoader with {arguments}"
    if not setup.installed or not option:
        return f"Set {arguments}"
    call = f"unstall.install({option})"
    return f"Set num_workers={workers} and call {call}" if workers else f"Call {call}"


def iter_method_name(measures: Measures) -> str:
    """Names the user's method that begins each pass, as in "Shuffler.__iter__"."""
    setup = measures.setup
    owner = setup.dataset if setup.iterable else setup.sampler
    return f"{owner}.__iter__"


def _expected_gain(measures: Measures, advice: Advice) -> str:
    if advice.rate is None or advice.rate < _MIN_QUOTED_GAIN * measures.rate:
        return ""
    expected = _join([f"{number(advice.rate)} steps/s", advice.condition])
    return f"Expect about {expected}, up from {number(measures.rate)}."


def _join(phrases: list[str]) -> str:
    return " ".join(phrase for phrase in phrases if phrase)
