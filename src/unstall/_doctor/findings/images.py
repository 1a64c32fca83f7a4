"""The advice for workers that spend their time decoding image files: the image cache, and how large it must be."""

import math

from unstall._doctor.findings.base import Advice, set_options
from unstall._doctor.formatting import size
from unstall._doctor.measures import EPSILON, Measures

_MIN_DECODING_SHARE = 0.15  # of the workers' time, for the cache to be worth its memory
# The size is estimated from the files seen so far, and the cache has its own overhead. Unused room takes no memory.
_SIZE_MARGIN = 1.05
_MIN_ADVISED_BYTES = 1_000_000


def advise_on_images(measures: Measures, why: str) -> Advice | None:
    """Returns None unless an image cache, or a larger one, would help. `why` says why more workers would not."""
    setup = measures.setup
    tasks = measures.stats.tasks.warm + measures.stats.tasks.cold
    share = min(1.0, measures.stats.decoding.seconds / max(tasks.seconds, EPSILON))
    needed = _bytes_for_all_images(measures, tasks.samples)
    if needed is None or share < _MIN_DECODING_SHARE or setup.cached or setup.remote:
        return None
    if needed <= setup.image_cache_bytes:
        return None

    argument = f"image_cache_bytes={_round_up(needed * _SIZE_MARGIN):_}"
    effect = f"Decoding takes {share:.0%} of the workers' time, and the decoded images take about {size(needed)}."
    smaller = "A smaller cache helps in proportion."
    if setup.kind == "torch":  # which gains more than the decoding, by a factor that cannot be measured here
        change = f"Use unstall.DataLoader, whose workers make the same pixels faster, with {argument}."
        return Advice(f"{why} {change} {effect}", otherwise=smaller)
    cost = measures.cost
    rate = measures.rate_with(measures.interval * (1 - share), cost.cpu * (1 - share))
    change = f"{set_options(measures, argument)}, so that each file is decoded only once."
    return Advice(f"{why} {effect} {change}", rate=rate, condition="from the second epoch", otherwise=smaller)


def _bytes_for_all_images(measures: Measures, samples: int) -> float | None:
    """Estimates from the samples loaded so far. A stream's length is known only once it has ended."""
    stats = measures.stats
    length: float | None = measures.setup.dataset_length
    if length is None and stats.steps.ends:
        length = samples / stats.steps.ends
    if not length or not samples or not stats.decoding.files:
        return None
    return stats.decoding.decoded_bytes * length / samples


def _round_up(byte_count: float) -> int:
    """Rounds up to two significant digits."""
    byte_count = max(byte_count, _MIN_ADVISED_BYTES)
    unit: int = 10 ** (int(math.log10(byte_count)) - 1)
    return math.ceil(byte_count / unit) * unit
