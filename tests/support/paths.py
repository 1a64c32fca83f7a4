"""Folders that tests read."""

import pathlib

SUPPORT = pathlib.Path(__file__).parent
SAVED = SUPPORT.parent / "saved"
ROOT = SUPPORT.parent.parent
