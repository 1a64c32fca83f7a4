"""The ``unstall`` command."""

import argparse
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="unstall", description="A drop-in DataLoader that keeps training fed.")
    parser.add_argument("--version", action="version", version=f"unstall {metadata.version('unstall')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    about = "train a small model with torch's loader and with unstall's, and compare"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="IMAGE_FOLDER",
        help="your own images, with a subfolder for each class (default: generated pictures)",
    )
    options = parser.parse_args(arguments)

    from unstall._demo.pictures import FolderError
    from unstall._demo.show import run_demo

    try:
        return run_demo(options.folder)
    except FolderError as error:
        demo.error(str(error))
    except KeyboardInterrupt:
        return _INTERRUPTED
