"""The command line: flags in, recipe called, errors printed. It loads torch only to do work."""

import sys
from importlib.util import find_spec

from snugfit.terminal import escape_what_cannot_be_encoded

_EXTRA = (
    "accelerate",
    "filelock",
    "google_crc32c",
    "matplotlib",
    "rich",
    "rouge_score",
    "sacrebleu",
    "safetensors",
    "tensorboard",
    "transformers",
    "typer",
)


def main() -> None:
    escape_what_cannot_be_encoded()
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(
            f"Error: the commands need {', '.join(missing)}. Install snugfit with its train extra: "
            'in its folder, run pip install ".[train]"'
        )
    from snugfit.cli.app import app

    # The commands expand globs themselves, the same way on every system.
    app(prog_name="snugfit", windows_expand_args=False)
