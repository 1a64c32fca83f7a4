"""Builds the two C extensions of the fused image path. All else about the package is in pyproject.toml.

Both are optional: without a compiler or libjpeg-turbo's headers the package still installs, and its report says so.
"""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/unstall/_worker/fused/c")
KERNELS = ["kernels_module", "affine", "colour", "draws", "floats", "layout", "resample", "weights"]
FLAGS = [
    "-O3",
    "-ffp-contract=off",  # a fused multiply-add rounds once where Pillow rounds twice
    "-fno-trapping-math",  # lets loops with divisions be vectorised; it changes no result
    "-fno-wrapv",  # Python's own flags turn this on, which keeps loops from being vectorised
    "-fvisibility=hidden",
]


def extension(name: str, sources: list[str], libraries: list[str]) -> Extension:
    return Extension(
        f"unstall._worker.fused.{name}",
        sources=[(SOURCES / f"{source}.c").as_posix() for source in sources],
        depends=[header.as_posix() for header in SOURCES.glob("*.h")],
        libraries=libraries,
        extra_compile_args=FLAGS,
        define_macros=[("Py_LIMITED_API", "0x030A0000")],  # so that one wheel serves Python 3.10 and later
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[extension("_kernels", KERNELS, ["m"]), extension("_jpeg", ["jpeg_module"], ["jpeg"])],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
