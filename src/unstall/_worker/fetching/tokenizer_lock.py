"""Makes a worker's threads take turns at a tokenizer of transformers, which this module does not import.

Each call first sets its own truncation and padding in the compiled tokenizer, which all the threads share.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from unstall._worker.fetching.attribute_lock import AttributeLock, LockedAttribute

_METHODS = ("__call__", "encode", "encode_plus", "batch_encode_plus")
_locked_classes: set[type] = set()


def lock_tokenizer_calls(cls: type, lock: AttributeLock) -> None:
    """Change the class for good, if it is that of such a tokenizer. Only a worker may do that."""
    base = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
    if base not in cls.__mro__ or cls in _locked_classes:
        return
    _locked_classes.add(cls)
    for name in _METHODS:
        if hasattr(cls, name):
            setattr(cls, name, _with_lock(getattr(cls, name), lock))


def _with_lock(method: Callable[..., Any], lock: AttributeLock) -> Callable[..., Any]:
    settings = LockedAttribute(lock, lambda: "a tokenizer's truncation and padding")

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with lock.borrowed(settings):
            return method(*args, **kwargs)

    return call
