"""Makes a new process fit to load data: signals, scheduling and thread counts."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil
import torch

from unstall._system import kernel

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OPENMP_VARIABLE = "OMP_NUM_THREADS"
_OPENCV_VARIABLE = "OPENCV_FOR_THREADS_NUM"
_PR_SET_PDEATHSIG = 1
GROUP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")  # what terminals and schedulers send
_TIMER_SIGNALS = ("SIGALRM", "SIGVTALRM")  # datasets time themselves out with these


def reset_signals() -> None:
    """Signals to the whole group are for the trainer, which may want a last batch and then stops its workers.

    They get a handler that does nothing: programs that the dataset starts would inherit ignoring them.
    """
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        name = getattr(number, "name", "")
        if name in GROUP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
            if hasattr(signal, "siginterrupt"):
                signal.siginterrupt(number, False)
        elif callable(signal.getsignal(number)) and name not in _TIMER_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGXFSZ"):  # as when Python starts: a file that is too large is then an error, not a death
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [getattr(signal, name) for name in GROUP_SIGNALS])


def die_with_parent() -> None:
    """Linux only. It works even if the worker is stuck in native code."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def lower_priority() -> None:
    """Linux only. A worker that is woken by a task then does not push the trainer, which sent it, off its core."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, kernel.SCHED_BATCH, os.sched_param(0))


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except OSError:  # no descriptor is left to look with
        return True


def renew_torch_pool() -> None:
    """After a fork, torch replaces its thread pool at the next use. That fails if several threads get there at once."""
    torch.set_num_threads(1)


def limit_threads() -> None:
    """One thread for each numerical library, loaded or not, unless the user chose a number for it."""
    if _OPENMP_VARIABLE not in os.environ:
        import threadpoolctl  # here, since it sets an environment variable, which the trainer must not get

        limits = {"openmp": 1}
        if not any(name in os.environ for name in _BLAS_VARIABLES):
            limits["blas"] = 1
        os.environ[_OPENMP_VARIABLE] = "1"
        for name in _BLAS_VARIABLES:
            os.environ.setdefault(name, "1")
        threadpoolctl.threadpool_limits(limits)
    renew_torch_pool()  # with one thread whatever the user chose, as in torch
    if _OPENCV_VARIABLE not in os.environ:
        os.environ[_OPENCV_VARIABLE] = "1"
        cv2 = sys.modules.get("cv2")
        if cv2 is not None and cv2.getNumThreads() == cv2.getNumberOfCPUs():
            cv2.setNumThreads(0)  # with 1, it would wait for threads that the fork left behind
