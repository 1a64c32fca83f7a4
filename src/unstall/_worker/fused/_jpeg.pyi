"""Calls libjpeg-turbo, without the GIL. `size` and `bands` are what Pillow has read in the file's header."""

def is_whole(data: bytes, size: tuple[int, int], bands: int, /) -> bool:
    """Whether this is a baseline JPEG with sound tables and one scan that reaches its end marker.

    Pillow raises no error for such a file, so its decoding can wait.
    """

def decode(
    data: bytes, size: tuple[int, int], bands: int, box: tuple[int, int, int, int], /
) -> tuple[bytes, int, int, int, int] | None:
    """Return the fields of the `Pixels` in a box, or None if the decoder has any complaint."""
