"""Finds and reads users' text files."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugfit.errors import InputError
from snugfit.text.decoding import decoded, require_no_nul


def find_files(source: str, *, excluding: Path | None = None) -> list[Path]:
    """The files of a path, folder or glob, in an order that is the same on every system.

    Hidden files count only when named. `excluding` is a command's own output, which may lie among its input.
    """
    if not source:
        raise InputError("the data set's name is empty: give a file, a folder or a glob")
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return [path]
    matches = [path] if path.exists() else _glob(str(path))
    if not matches:
        raise InputError(f"{source}: no such file or folder, and no file matches it as a glob")
    for folder in [match for match in matches if match.is_dir()]:
        matches += _glob(str(Path(glob.escape(str(folder)), "**")))
    files = {match for match in matches if not match.is_dir()}
    if excluding is not None and not path.resolve().is_relative_to(output := excluding.resolve()):
        files = {file for file in files if not file.resolve().is_relative_to(output)}
    if not files:
        raise InputError(f"{source} is empty: it holds 0 files")
    return sorted(files, key=lambda file: file.parts)


def _glob(pattern: str) -> list[Path]:
    # Path.glob refuses absolute patterns, and includes hidden files.
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the file when the system cannot read it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from error


def require_rereadable(path: Path) -> None:
    """A missing file is left for its reader to report."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file, and it has to be read more than once")


def read_text(path: Path, encoding: str | None, newline: str | None = None) -> str:
    """The file's text, with no byte-order mark, and by default with `\\n` for every line ending."""
    with reading(path), path.open("rb") as data, decoded(data, path, encoding, newline) as text:
        return require_no_nul(text.read()).removeprefix("\ufeff")
