"""Token archives: a compressed `.npz` with one 1-D integer array per chunk."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from snugfit.atomic import replacing
from snugfit.errors import InputError, first_line

Tokens = NDArray[np.integer[Any]]


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_archive(path: Path, vocabulary_size: int) -> list[Tokens]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            chunks = {name: np.asarray(archive[name]) for name in archive.files}
    except (BadZipFile, EOFError, MemoryError, OSError, RuntimeError, ValueError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a token archive: {first_line(error)}") from error
    for name, chunk in chunks.items():
        if chunk.ndim != 1 or (chunk.size and chunk.dtype.kind not in "iu"):
            raise InputError(
                f"{path}: {name} is a {chunk.ndim}-D array of {chunk.dtype}, not a 1-D array of token ids"
            )
        if chunk.size and not 0 <= chunk.min() <= chunk.max() < vocabulary_size:
            raise InputError(
                f"{path}: {name} has token ids from {chunk.min()} to {chunk.max()}, but the model's go from "
                f"0 to {vocabulary_size - 1}. Encode the text with the model that you train."
            )
    return [chunk for chunk in chunks.values() if chunk.size]


def write_archive(path: Path, chunks: Sequence[Tokens]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, *chunks)
