"""The ``unstall`` command. It imports no torch, since a script may have to prepare the environment for that."""

import argparse
import ast
import functools
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from unstall._startup.script import INTERRUPTED, run_script
from unstall._startup.script_arguments import add_script_arguments

_DEMO_INTERRUPTED = 130  # the status that a shell gives a command which Ctrl-C has ended
_CONSTANTS = {"true": True, "false": False, "none": None}
_CHECK_DEVICE = """
import ast, sys
from unstall._config.devices import check_device
try:
    check_device(ast.literal_eval(sys.argv[1]))
except Exception as error:
    print(error)
    sys.exit(1)
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status. They default to the process's own."""
    if arguments is None:
        arguments = sys.argv[1:]
    parser = _make_parser(is_for_doctor="doctor" in arguments[:1])
    options = parser.parse_args(arguments)
    status: int = options.perform(options)
    if status == INTERRUPTED:
        _end_as_interrupted()
    return status


def _make_parser(is_for_doctor: bool) -> argparse.ArgumentParser:
    """The parser of all commands. Each sets ``options.perform`` to a function from the options to an exit status."""
    # Without abbreviations, since a script's own `--h` would be refused as an ambiguous one of ours.
    parser = argparse.ArgumentParser(
        prog="unstall", description="A drop-in DataLoader that keeps training fed.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"unstall {metadata.version('unstall')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = _add_command(commands, "demo", "train a small model with torch's loader and with unstall's, and compare")
    demo.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="IMAGE_FOLDER",
        help="your own images, with a subfolder for each class (default: generated pictures)",
    )
    demo.set_defaults(perform=functools.partial(_demo, demo))

    run = _add_command(
        commands, "run", "run a script unchanged, with its torch DataLoaders running on unstall's loader"
    )
    run.add_argument(
        "--set",
        action="append",
        default=[],
        type=_read_setting,
        dest="settings",
        metavar="NAME=VALUE",
        help="give every loader an option of unstall's, as in --set on_error=skip; may be repeated",
    )
    add_script_arguments(run)
    run.set_defaults(perform=functools.partial(_run, run))

    doctor = _add_command(commands, "doctor", "run a script, and report how long it waits for data, and why")
    if is_for_doctor:  # the import takes time, and a script under `run` should start as soon as under Python
        from unstall._doctor.command import cli

        cli.add_arguments(doctor)
        doctor.set_defaults(perform=cli.main)
    return parser


def _add_command(commands: Any, name: str, about: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    return parser


def _demo(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from unstall._demo.pictures import FolderError
    from unstall._demo.show import run_demo

    try:
        return run_demo(options.folder)
    except FolderError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return _DEMO_INTERRUPTED


def _read_setting(argument: str) -> tuple[str, Any]:
    """Read NAME=VALUE. The value is a Python literal, or else text."""
    name, equals, text = (part.strip() for part in argument.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"should be NAME=VALUE, as in on_error=skip, but got {argument!r}")
    name = name.replace("-", "_")
    if text.lower() in _CONSTANTS:
        return name, _CONSTANTS[text.lower()]
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return name, text


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if options.settings:
        _pass_on_settings(parser, dict(options.settings))
    return run_script(options.script, options.arguments, setup="unstall:install", is_module=options.is_module)


def _pass_on_settings(parser: argparse.ArgumentParser, settings: dict[str, Any]) -> None:
    """Check the options, and leave them where ``install()`` finds them."""
    from unstall._config import install_options

    earlier = install_options.inherited().values
    without_device = {name: value for name, value in settings.items() if name != "device"}
    try:
        install_options.check_install_options(without_device, earlier)
    except (TypeError, ValueError, ImportError) as error:
        parser.error(f"argument --set: {error}")
    if settings.get("device") is not None:  # only torch can check it, so another process does
        command = [sys.executable, "-c", _CHECK_DEVICE, repr(settings["device"])]
        check = subprocess.run(command, capture_output=True, text=True)
        if check.returncode:
            parser.error(f"argument --set: {check.stdout.strip() or check.stderr}")
    install_options.pass_on(earlier | settings)


def _end_as_interrupted() -> NoReturn:
    """Have Python shut down and end by SIGINT, which also stops a shell's loop."""
    sys.excepthook = lambda *exception: None  # the script's traceback has been printed already
    raise KeyboardInterrupt
