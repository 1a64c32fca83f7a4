"""Numbers and names, as the report writes them."""

import os
import re

# Control characters, line separators, marks that change the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float) -> str:
    """Two significant digits below ten, and a whole number from there: "0.25", "1,234"."""
    if value >= 9.95:
        return f"{value:,.0f}"
    return f"{value:.2g}"


def duration(seconds: float) -> str:
    """A time in the unit that suits it: "120 s", "1.5 s", "20 ms", "50 us"."""
    if seconds >= 99.5:
        return f"{seconds:,.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    if seconds >= 1e-4:
        return f"{number(seconds * 1e3)} ms"
    if seconds <= 0:
        return "0 ms"
    return f"{number(seconds * 1e6)} us"


def size(byte_count: float) -> str:
    """An amount of memory: "1.5 GB", "200 MB"."""
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    return f"{number(byte_count / 1e6)} MB"


def counted(count: float, noun: str) -> str:
    """A count with its noun, in the plural where that is due: "1 epoch", "2 batches"."""
    if count == 1:
        ending = ""
    elif noun.endswith(("ch", "ss")) and not noun.endswith("epoch"):
        ending = "es"
    else:
        ending = "s"
    return f"{round(count, 1):,.10g} {noun}{ending}"


def relative_path(path: str) -> str:
    """The path from the working folder, if it lies within. A line number may follow it."""
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path


def printable(text: str) -> str:
    """Escapes the characters that would steer a terminal, or that cannot be encoded. The user's names may hold them."""
    return _UNPRINTABLE.sub(_escape_sequence, text)


def _escape_sequence(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")
