"""Whether a spawned fork server may fork its workers, or must spawn each of them."""

import ctypes
import os
import sys
import threading

import psutil
import torch

from unstall._inspect import kinds
from unstall._inspect.ownership import is_user_module
from unstall._rng.generators import GENERATORS

_CUDA_DRIVER = "libcuda.so.1"
_CUDA_ERROR_NOT_INITIALIZED = 3


def is_safe_to_fork() -> bool:
    """False if the imports made something that each spawned worker should have had a fresh one of."""
    if threading.active_count() > 1 or _has_started_cuda() or _has_connections():
        return False
    return not _has_global_generator_or_handle()


def _has_started_cuda() -> bool:
    """Whether the CUDA driver has started, after which a forked child cannot use CUDA.

    ``torch.cuda.is_available()`` starts it, as other libraries do, while torch still counts CUDA as not initialised.
    So the driver itself is asked, with a call that fails until it has started.
    """
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return False
    count_devices = getattr(driver, "cuDeviceGetCount", None)
    if count_devices is None:  # it cannot be asked
        return True
    status: int = count_devices(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED


def _has_connections() -> bool:
    try:
        return bool(psutil.Process().net_connections("inet"))
    except (OSError, psutil.Error):
        return False


def _has_global_generator_or_handle() -> bool:
    """Whether one of the user's modules has a random generator, or a handle such as an open file, as a global."""
    for name, module in list(sys.modules.items()):
        if not is_user_module(name):
            continue
        for value in getattr(module, "__dict__", {}).values():
            if issubclass(type(value), GENERATORS) or kinds.is_known_handle(value):
                return True
    return False
