"""Numbers and names, as the report writes them."""

import os
import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.0f} s" if seconds >= 99.5 else f"{seconds:.1f} s"
    if seconds >= 1e-4 or seconds <= 0:
        return f"{number(max(0.0, seconds) * 1e3)} ms"
    return f"{number(seconds * 1e6)} us"


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{number(count / 1e6)} MB"


def counted(count: float, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "ss")) and not noun.endswith("epoch") else "s"
    return f"{round(count, 1):,.10g} {noun}{'' if count == 1 else plural}"


def place(where: str) -> str:
    """From the working folder, if it lies within."""
    try:
        return where.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return where


def printable(text: str) -> str:
    """The user's names may hold characters that would steer a terminal, or that cannot be encoded."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
