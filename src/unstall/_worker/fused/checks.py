"""Says which steps may be fused in this process, and compares a share of their real results with Pillow's."""

import warnings

import PIL
from PIL import Image

from unstall._worker.fused.log import LOG
from unstall._worker.fused.operations import Operation
from unstall._worker.fused.pillow import original
from unstall._worker.fused.pixels import Pixels, from_pillow, moved, packed_strips
from unstall._worker.fused.proofs import PROOFS, Proof

# A check costs up to ten fused samples. The period is prime, so that it falls on every image of a sample in turn.
_FIRST_CHECKS = 2
_CHECK_PERIOD = 251


class Schedule:
    """Picks the results that are to be compared: a worker's first, and then one in so many."""

    def __init__(self) -> None:
        self._count = 0

    def is_due(self) -> bool:
        self._count += 1
        return self._count <= _FIRST_CHECKS or self._count % _CHECK_PERIOD == 0


_is_allowed: dict[str | None, bool] = {}  # by step
_stopped: set[str | None] = set()  # the steps that have given a wrong result
_schedule = Schedule()


def forget() -> None:
    """Begin anew, as a new worker must."""
    global _schedule
    _is_allowed.clear()
    _stopped.clear()
    _schedule = Schedule()


def allows(step: str | None, proof: Proof | None = None) -> bool:
    """Return whether a step may be fused. The first call runs its proof: the one given, or else the one in `PROOFS`."""
    is_allowed = _is_allowed.get(step)
    if is_allowed is not None:
        return is_allowed
    try:
        is_allowed = (proof or PROOFS[step])()
    except Exception:  # Pillow has changed in some other way
        is_allowed = False
    if is_allowed:
        LOG.fused(str(step))
    else:
        LOG.not_fused(f"{step} does not give the results of Pillow {PIL.__version__}")
    return _is_allowed.setdefault(step, is_allowed)


def is_stopped(step: str) -> bool:
    return step in _stopped


def stop(step: str | None) -> None:
    """Stop fusing a step that has given a wrong result for a real sample, and warn."""
    _is_allowed[step] = False
    _stopped.add(step)
    LOG.not_fused(f"{step} differed for a real sample, and was stopped")
    warnings.warn(
        f"unstall's fused {step} differed from the result of Pillow {PIL.__version__} and torchvision. This sample has "
        "their result, and this worker no longer fuses that step. Only some samples are compared, so others may have "
        "differed too. Pass fuse=False, and please report this.",
        RuntimeWarning,
        stacklevel=2,
    )


def pixels_of(operation: Operation) -> Pixels:
    """Return the whole result of an operation. It is Pillow's if the kernels' is found to differ."""
    if _stopped and any(earlier.step in _stopped for earlier in operation.in_order()):
        return from_pillow(operation.pillow_result())
    pixels = operation.render(operation.whole)
    if operation.step is None or not _schedule.is_due():
        return pixels
    expected = operation.pillow_result()
    if _has_made(operation, expected):
        return pixels
    wrong_steps = (earlier.step for earlier, result in operation.pillow_results() if not _has_made(earlier, result))
    stop(next(filter(None, wrong_steps), operation.step))
    return from_pillow(expected)


def _has_made(operation: Operation, expected: Image.Image) -> bool:
    """Whether what the kernel has made is that part of Pillow's result."""
    if operation.made is None:
        return True
    box, pixels = operation.made
    for part, levels in packed_strips(pixels, operation.mode):
        if levels != original.tobytes(original.crop(expected, moved(part, box[0], box[1]))):
            return False
    return True
