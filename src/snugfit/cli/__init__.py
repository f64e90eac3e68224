"""The command line: flags in, recipe called, errors printed. It loads torch only to do work."""

import io
import sys
from importlib.util import find_spec

_EXTRA = ("accelerate", "filelock", "rich", "safetensors", "tensorboard", "transformers", "typer")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode most of what a model writes
            stream.reconfigure(errors="backslashreplace")
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(
            f"Error: the commands need {', '.join(missing)}. Install snugfit with its train extra: "
            'in its folder, run pip install ".[train]"'
        )
    from snugfit.cli.app import app

    # The commands expand globs themselves, the same way on every system.
    app(prog_name="snugfit", windows_expand_args=False)
