"""Collects every rank's loader states, for a trainer that saves on all ranks but keeps only one rank's result."""

import json
from typing import Any

from unstall._errors import warn_user
from unstall._iterator.state_format import rank_keys_in
from unstall._ranks.channel import SilentRankError
from unstall._ranks.exchange import gather_on_first_rank, text_of_first_rank

# A rank that saves alone, as after an exception, waits no longer for the others.
_WAIT_SECONDS = 60.0
_PURPOSE = "give its DataLoader's state"

States = dict[int, dict[str, Any]]  # by a number that stands for the same loader on all ranks


class RankStates:
    """One process's part in each save. Once a rank has not answered, later saves do not wait again."""

    def __init__(self) -> None:
        self._error: SilentRankError | None = None

    def merge(self, states: States, on_all_ranks: bool) -> States:
        """Return the states with the other ranks' keys added on rank 0. With `on_all_ranks`, all get its result."""
        own = {number: {key: state[key] for key in rank_keys_in(state)} for number, state in states.items()}
        if not any(own.values()):
            return states
        if self._error is None:
            others, self._error = gather_on_first_rank(json.dumps(own), _WAIT_SECONDS, _PURPOSE)
            for text in others:
                states = {number: keys | states[number] for number, keys in _read(text).items()}
            if on_all_ranks and (others or self._error is None):
                try:
                    states = _read(text_of_first_rank(None, json.dumps(states), 2 * _WAIT_SECONDS, _PURPOSE))
                except SilentRankError as error:
                    self._error = self._error or error
        if self._error is not None:
            warn_user(f"This checkpoint may lack some ranks' DataLoader states. Save on all ranks. {self._error}")
        return states


def _read(text: str) -> States:
    return {int(number): state for number, state in json.loads(text).items()}
