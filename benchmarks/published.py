"""Stores a benchmark's rows in `figures/`, from which `fill_tables.py` writes the manual's tables."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "figures"


def publish(file: str, table: str, rows: list[dict[str, object]]) -> None:
    print(*rows, sep="\n", flush=True)
    path = FOLDER / file
    figures = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(figures | {table: rows}, indent=1) + "\n", encoding="utf-8")
