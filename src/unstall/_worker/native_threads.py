"""Limits the threads of OpenMP and BLAS libraries. Every use of threadpoolctl is here."""

import os
import re

# Importing threadpoolctl sets this variable, which the main process must not get.
_DUPLICATE_OPENMP_VARIABLE = "KMP_DUPLICATE_LIB_OK"
_had_variable = _DUPLICATE_OPENMP_VARIABLE in os.environ
import threadpoolctl  # noqa: E402

if not _had_variable:
    os.environ.pop(_DUPLICATE_OPENMP_VARIABLE, None)

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OPENMP_VARIABLE = "OMP_NUM_THREADS"
_NUMERICAL_LIBRARY = re.compile("blas|blis|mkl|omp", re.IGNORECASE)


class _QuickController(threadpoolctl.ThreadpoolController):  # type: ignore[misc]
    """Passes over other libraries by name. Resolving the path of each would delay the first batch by 20 ms."""

    def _make_controller_from_path(self, filepath: str) -> None:
        if _NUMERICAL_LIBRARY.search(os.path.basename(filepath)):
            super()._make_controller_from_path(filepath)


def limit_openmp_and_blas() -> None:
    """Allow each one thread, whether or not it is loaded yet, unless the user has chosen a number."""
    if _OPENMP_VARIABLE in os.environ:
        return
    limits = {"openmp": 1}
    if not any(name in os.environ for name in _BLAS_VARIABLES):
        limits["blas"] = 1
    # The variables reach the libraries that are loaded later, and threadpoolctl those that are loaded already.
    os.environ[_OPENMP_VARIABLE] = "1"
    for name in _BLAS_VARIABLES:
        os.environ.setdefault(name, "1")
    os.environ.setdefault(_DUPLICATE_OPENMP_VARIABLE, "True")  # this call may start two OpenMP libraries
    _QuickController().limit(limits=limits)
