"""What this process has done with images, for the report. The profiler takes it away after each task."""

from unstall._doctor.recording.records import Decision, DecisionKind, Decoding, ImageNotes

_MAX_DECISIONS = 64


class ImageLog:
    """Gathers each decision once, and sums up the decoding. There is one for the process."""

    def __init__(self) -> None:
        self.has_news = False
        self._seen: set[tuple[DecisionKind, str]] = set()
        self._decisions: list[Decision] = []
        self._decoding = Decoding()

    def fused(self, step: str) -> None:
        """Note that a kernel has done this step."""
        self.decide("fused", step)

    def not_fused(self, reason: str) -> None:
        """Note why something has run as written."""
        self.decide("not-fused", reason)

    def decide(self, kind: DecisionKind, reason: str) -> None:
        if (kind, reason) not in self._seen and len(self._seen) < _MAX_DECISIONS:
            self._seen.add((kind, reason))
            self._decisions.append(Decision(kind, reason))
            self.has_news = True

    def opened(self, decoded_bytes: int, is_cached: bool) -> None:
        """Count a file that the image cache holds, or could hold."""
        self._decoding.files += 1
        self._decoding.cached_files += is_cached
        self._decoding.decoded_bytes += decoded_bytes
        self.has_news = True

    def decoded(self, seconds: float) -> None:
        """Count time that the image cache could save."""
        self._decoding.seconds += seconds

    def take(self) -> ImageNotes:
        """Return what is new since the last call."""
        notes = ImageNotes(self._decisions, self._decoding)
        self.has_news = False
        self._decisions = []
        self._decoding = Decoding()
        return notes

    def clear(self) -> None:
        """Forget everything, as a new worker must."""
        self.take()
        self._seen.clear()


LOG = ImageLog()
