"""Splits a table into cells, as spreadsheets, pandas, R and people save it."""

import csv
import math
import re
from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import InputError
from snugfit.text.files import read_text

SPACE = " "
# In the order of preference: a comma may be a decimal mark, and a space may follow any of the others.
_SEPARATORS = ("\t", ";", "|", ",", SPACE)
_FEWEST_COLUMNS = 3
_EMPTY_ROW = re.compile(r'[\s,;|"]*|[\s|:]*---[-\s|:]*')  # the second is the rule under a header


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # stripped, and without the empty ones at the end
    width: int  # with them
    separator: str
    is_comment: bool  # it began with `#`, which `cells` is without

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path, encoding: str) -> list[Row]:
    """The rows that are not empty, of a table with at least three columns."""
    numbered = enumerate(read_text(path, encoding).replace("\ufeff", "").split("\n"), 1)
    lines = {number: line for number, line in numbered if not _EMPTY_ROW.fullmatch(line)}
    try:
        splits = {each: sum(_is_split_by(each, line) for line in lines.values()) for each in _SEPARATORS}
        usual = next(each for each in _SEPARATORS if 2 * splits[each] >= max(splits.values()))
        return [_row(number, line, usual) for number, line in lines.items()]
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from error


def _row(number: int, line: str, usual: str) -> Row:
    """A line that was typed with another separator is split by that one."""
    is_comment = line.lstrip().startswith("#")
    line = line.lstrip().removeprefix("#") if is_comment else line
    separator = next((each for each in (usual, *_SEPARATORS) if _is_split_by(each, line)), usual)
    cells = [cell.strip() for cell in _split(line, separator)]
    width = len(cells)
    while cells and not cells[-1]:
        cells.pop()
    return Row(number, cells, width, separator, is_comment)


def _is_split_by(separator: str, line: str) -> bool:
    if separator != SPACE and separator not in line:
        return False
    # A title in a spreadsheet is followed by empty cells, which count here.
    return len(_split(line, separator)) >= _FEWEST_COLUMNS


def _split(line: str, separator: str) -> list[str]:
    if separator == SPACE:
        line = SPACE.join(line.split())
    if line.count('"') < 2:  # a lone quotation mark is part of a word
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def number_in(cell: str) -> float | None:
    """A finite number, with a decimal point or a decimal comma."""
    try:
        number = float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
