"""What both reproductions share: repeatable noise, small figures, and tables."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from threadpoolctl import threadpool_limits

from peer.privacy import mechanisms

SEED = 0
_DPI, _COLOURS = 80, 128

Table = Mapping[str, Mapping[str, Any]]


@contextmanager
def repeatable() -> Iterator[None]:
    """Seed this process's privacy noise. The product itself takes no seed."""
    seeded = SimpleNamespace(urandom=np.random.default_rng(SEED).bytes)
    with threadpool_limits(1), mock.patch.object(mechanisms, "os", seeded):
        yield


def save(figure: Figure, path: Path) -> None:
    """A palette makes the file a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=_DPI)
    Image.open(buffer).convert("RGB").quantize(_COLOURS).save(path, optimize=True)


def publish(tables: Mapping[str, Table], stem: Path) -> None:
    """Write the tables to `stem`.md and `stem`.json, and print them."""
    text = "\n".join(f"## {title}\n\n{_markdown(table)}\n" for title, table in tables.items())
    stem.with_suffix(".json").write_text(json.dumps(tables, indent=1))
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)


def _markdown(table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, row in table.items():
        cells = (row.get(column, "") for column in columns)
        lines.append([name, *(cell if isinstance(cell, str) else f"{cell:.3f}" for cell in cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
