"""Makes a new process fit to load data: signals, scheduling and thread counts."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil
import torch

from unstall._system import kernel
from unstall._worker.native_threads import limit_openmp_and_blas

GROUP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")  # what terminals and schedulers send
_TIMER_SIGNALS = ("SIGALRM", "SIGVTALRM")  # datasets time themselves out with these
_PR_SET_PDEATHSIG = 1

_OPENCV_VARIABLE = "OPENCV_FOR_THREADS_NUM"


def reset_signals() -> None:
    """Drop the signal handlers of the main process, but for timers, and take no notice of signals to the whole group.

    Those are for the main process, which may want a last batch and then stops its workers. SIGINT is ignored. The
    others get a handler that does nothing, since programs that the dataset starts would inherit ignoring them.
    """
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        name = getattr(number, "name", "")
        handler = signal.getsignal(number)
        if name in GROUP_SIGNALS and handler != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
            if hasattr(signal, "siginterrupt"):
                signal.siginterrupt(number, False)
        elif callable(handler) and name not in _TIMER_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGXFSZ"):  # as when Python starts: a file that is too large is then an error, not a death
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [getattr(signal, name) for name in GROUP_SIGNALS])


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends. That works even if it is stuck in native code."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def lower_priority() -> None:
    """Have Linux schedule this process as batch work, unless it has a special policy already.

    A worker that is woken by a task then does not push the main process, which sent the task, off its core.
    """
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, kernel.SCHED_BATCH, os.sched_param(0))


def is_running(process: psutil.Process) -> bool:
    """Whether a process is still there and is not a zombie. If that cannot be found out, it counts as running."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except OSError:  # no descriptor is left to look with
        return True


def renew_torch_pool() -> None:
    """Give torch one thread, and so have it replace its thread pool at once.

    After a fork, torch would replace the pool at its next use. That fails if several threads get there together.
    """
    torch.set_num_threads(1)


def limit_threads() -> None:
    """Allow one thread to each numerical library, loaded or not, unless the user chose a number for it."""
    limit_openmp_and_blas()
    renew_torch_pool()  # with one thread whatever the user chose, as in torch
    if _OPENCV_VARIABLE not in os.environ:
        _limit_opencv()


def _limit_opencv() -> None:
    os.environ[_OPENCV_VARIABLE] = "1"
    cv2 = sys.modules.get("cv2")
    if cv2 is not None and cv2.getNumThreads() == cv2.getNumberOfCPUs():  # or the user has chosen a number
        cv2.setNumThreads(0)  # with 1, it would wait for threads that the fork left behind
