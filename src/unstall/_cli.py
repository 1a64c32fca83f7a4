"""The ``unstall`` command. It imports no torch, since a script may have to prepare the environment for that."""

import argparse
import functools
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from unstall._startup.script import INTERRUPTED, add_script_arguments, run_script

_DEMO_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Without abbreviations, since a script's own `--h` would be refused as an ambiguous one of ours.
    parser = argparse.ArgumentParser(
        prog="unstall", description="A drop-in DataLoader that keeps training fed.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"unstall {metadata.version('unstall')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    demo = add_command("demo", "train a small model with torch's loader and with unstall's, and compare")
    demo.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="IMAGE_FOLDER",
        help="your own images, with a subfolder for each class (default: generated pictures)",
    )
    demo.set_defaults(perform=functools.partial(_demo, demo))

    run = add_command("run", "run a script unchanged, with its stock DataLoaders on unstall's engine")
    add_script_arguments(run)
    run.set_defaults(perform=_run)

    doctor = add_command("doctor", "run a script, and report how long it waits for data, and why")
    if "doctor" in arguments[:1]:  # a script under `run` should start as soon as under Python
        from unstall._doctor.command import cli

        cli.add_arguments(doctor)
        doctor.set_defaults(perform=cli.main)

    options = parser.parse_args(arguments)
    status: int = options.perform(options)
    if status == INTERRUPTED:
        _end_as_interrupted()
    return status


def _demo(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from unstall._demo.pictures import FolderError
    from unstall._demo.show import run_demo

    try:
        return run_demo(options.folder)
    except FolderError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return _DEMO_INTERRUPTED


def _run(options: argparse.Namespace) -> int:
    return run_script(options.script, options.arguments, setup="unstall:install")


def _end_as_interrupted() -> NoReturn:
    """Python then shuts down and ends by the signal, which also stops a shell's loop. The traceback is printed."""
    sys.excepthook = lambda *exception: None
    raise KeyboardInterrupt
