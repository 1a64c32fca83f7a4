"""Moves one value between the ranks of a group. Every rank must make the same calls, in the same order."""

from typing import Any

from unstall._ranks.channel import SilentRankError, channel_of


def text_of_first_rank(group: Any, text: str, timeout: float | None, purpose: str) -> str:
    """Return the text that the group's rank 0 gives. A `timeout` of None is the group's."""
    channel = channel_of(group)
    timeout = timeout or channel.default_timeout
    topic = channel.new_topic("first")
    channel.connect(timeout, purpose)
    if channel.rank == 0:
        channel.post_long(topic, text.encode())
        return text
    channel.wait(lambda: [] if channel.have_posted(topic, [0]) else [0], timeout, purpose)
    return channel.take_long(topic, 0, takers=channel.size - 1).decode()


def gather_on_first_rank(value: str, timeout: float, purpose: str) -> tuple[list[str], SilentRankError | None]:
    """On rank 0 of the default group, return the values of the other ranks, and the error if some gave none.

    On the others, return no values.
    """
    channel = channel_of(None)
    topic = channel.new_topic("gather")
    try:
        channel.connect(timeout, purpose)
        if channel.rank != 0:
            channel.post_long(topic, value.encode())
            return [], None
    except SilentRankError as error:
        return [], error

    values: dict[int, str] = {}

    def find_silent() -> list[int]:
        for rank in channel.have_posted(topic, [rank for rank in range(1, channel.size) if rank not in values]):
            values[rank] = channel.take_long(topic, rank).decode()
        return [rank for rank in range(1, channel.size) if rank not in values]

    try:
        channel.wait(find_silent, timeout, purpose)
    except SilentRankError as error:
        return list(values.values()), error
    return list(values.values()), None
