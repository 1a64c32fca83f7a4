"""Builds the stand-in for CUDA, on which the CUDA build of torch runs without a GPU.

``runtime.c`` says what it models.
To run a program of your own on it, give that program the variables that `build` returns.
"""

import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys

import torch

FOLDER = pathlib.Path(__file__).parent


def why_unavailable():
    """What this machine lacks to build and run the stand-in, or None."""
    if sys.platform != "linux":
        return "the CUDA stand-in needs Linux"
    if shutil.which("gcc") is None:
        return "the CUDA stand-in needs gcc"
    if not (torch.version.cuda or "").startswith("13."):
        return f"the CUDA stand-in needs a build of torch for CUDA 13, and this is {torch.__version__}"
    if _nvidia_headers() is None:
        return "the CUDA stand-in needs the headers of the nvidia-cuda-runtime package, which torch from PyPI installs"
    return None


def build(folder):
    """Compile it into `folder`. Returns the environment variables with which a new process runs on it."""
    library = folder / "libcuda.so.1"
    command = [
        *("gcc", "-std=gnu11", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"),
        *("-Wall", "-Wextra", "-Werror"),
        "-Wno-unused-parameter",  # the signatures are NVIDIA's
        *("-I", FOLDER, "-isystem", _nvidia_headers()),
        *("-o", library, FOLDER / "runtime.c", "-ldl"),
    ]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    search_path = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "0",  # importing Lightning in an earlier test turns it on
    }


def _nvidia_headers():
    package = importlib.util.find_spec("nvidia")
    for location in package.submodule_search_locations if package else ():
        folder = pathlib.Path(location, "cu13", "include")
        if (folder / "driver_types.h").exists():
            return folder
    return None
