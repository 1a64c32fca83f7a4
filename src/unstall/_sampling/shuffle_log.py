"""Notices when a resumed run shuffles as an earlier epoch did, and so trains on the same order twice."""

from typing import Literal

from unstall._errors import DataWarning, warn_user

Cause = Literal["generator", "epoch", "items"]

_KEPT_AT_EACH_END = 16  # a script that starts again repeats the first passes, and a wrong epoch the latest
_CURES: dict[Cause, str] = {
    "generator": (
        "The global generators are as they were then, as happens when a script seeds them at its start. "
        "Save and restore their states with the checkpoint, or give the loader a generator=."
    ),
    "epoch": (
        "It has the same epoch number, which set_epoch must move on. A state from an epoch's last batch goes on with a "
        "whole new pass, so save the number of the next epoch with it."
    ),
    "items": (
        "The IterableDataset begins with the same items. Call its set_epoch as the saved run did. If it counts its "
        "passes itself, give it state_dict and load_state_dict."
    ),
}


class ShuffleLog:
    """The signatures of a loader's shuffles: hashes of whatever decided each. A `PassHistory` has one for its life."""

    def __init__(self) -> None:
        self._signatures: list[int] = []
        self._repeated: set[int] = set()  # those that the user has had twice, so that once more is no news
        self._loaded: set[int] = set()
        self._is_just_loaded = False

    def saved(self) -> tuple[int, ...]:
        return tuple(signature for signature in self._signatures if signature not in self._repeated)

    def restore(self, signatures: tuple[int, ...], warns: bool) -> None:
        """With `warns`, they are those of a loaded state."""
        self._signatures = list(signatures)
        self._repeated = set()
        if warns:
            self._loaded = set(signatures)
            self._is_just_loaded = True

    def add(self, signature: int, cause: Cause) -> None:
        """Note the shuffle of a pass that gives its first batch. Warn, once, if the loaded state has had it before."""
        signatures = self._signatures
        is_first_since_load = self._is_just_loaded
        self._is_just_loaded = False
        if signature not in signatures:
            signatures.append(signature)
            if len(signatures) > 2 * _KEPT_AT_EACH_END:
                del signatures[_KEPT_AT_EACH_END]
            return
        self._repeated.add(signature)
        if signature in self._loaded and self._is_due_to_resume(signature, cause, is_first_since_load):
            self._loaded = set()
            text = f"This epoch has the same shuffle as one from before the state was saved. {_CURES[cause]}"
            warn_user(text, DataWarning)

    def note_resumed_pass(self) -> None:
        """Note that the saved pass has gone on, so that the next one begins as it would have in the unbroken run."""
        self._is_just_loaded = False

    def _is_due_to_resume(self, signature: int, cause: Cause, is_first_since_load: bool) -> bool:
        """Return False where the unbroken run may have had the same repeat."""
        have_passes_differed = len(self._loaded) > 1
        if cause == "epoch":  # some programs never call set_epoch
            return is_first_since_load or have_passes_differed
        if cause == "items":  # any two passes may begin alike
            return is_first_since_load and have_passes_differed and signature == self._signatures[0]
        return True
