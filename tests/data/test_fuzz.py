"""Whatever a file holds, a reader gives a result or a PeerError."""

import io
import os
import zipfile
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from peer.base.errors import PeerError
from peer.data.keyed import read_keyed
from peer.data.rows import open_rows
from peer.data.series import read_series
from peer.data.source import Source
from tests.data.test_real_files import REFUSED, SAME

ROUNDS = int(os.environ.get("PEER_FUZZ_ROUNDS", "100"))
TIMES = [datetime(2024, 3, 30, 20) + timedelta(hours=n) for n in range(6)]
PIECES = [
    *"\n\r\t\0\",;|.-+/:# 09eTZ%'\x1a\ufeff²٣é",
    *("\n\n", " - ", "EST", "1e999", "9" * 25, "9" * 5_000, "-999", "Total", "2024", "Q1", "nan"),
]
SETTINGS = [
    *({"timezone": zone} for zone in ("Europe/Berlin", "-19:59", "Europe", "")),
    *(
        {"time_format": f}
        for f in ("unix", "unix_ns", "excel", "%Y-%m-%d %H:%M:%S", "%Y%", "%Y %Z")
    ),
    *({"time": time} for time in (1, [1, 2], [2, 1], [1, 1, 2], [1, 2, 2, 1], "²")),
    *({"repeats": keep} for keep in ("first", "mean", "update")),
    *({"header": line} for line in (0, 2, 99)),
    *({"delimiter": mark} for mark in ' "\n;é'),
    *({"encoding": name} for name in ("utf-16", "cp1252", "hex", "\0")),
    *({"where": where} for where in ("v=3.0", "2=", "=")),
    *(
        {"period_minutes": 30},
        {"decimal": ","},
        {"missing": ["nan", "1e999"]},
        {"categorical": [2]},
    ),
]
STORED = [
    pa.array(TIMES),
    pa.array([2**62, -(2**62), 0, 1, 2, None], pa.timestamp("ms", "Mars/Olympus")),
    pa.array([2**31 - 1, 0, 1, 2, 3, 4], pa.date32()),
    pa.array([np.inf, np.nan, 1e300, 0.5, -1, 2]),
    pa.array(np.arange(6, dtype=np.float16)),
    pa.array([2**64 - 1, 0, 1, 2, 3, 4], pa.uint64()),
    pa.array([2**62, 1, 2, 3, 4, 5], pa.duration("ns")),
    pa.array(range(6), pa.time32("s")),
    pa.array(range(6), pa.decimal128(30, 2)),
    pa.array([b"\xff", b"1", b"2", b"", b"3", None]),
    pa.array(["a", "1", None, "2024-01-01", "", "1"]).dictionary_encode(),
    pa.array([True, False, None] * 2),
    pa.array([[1.0], [], None] * 2),
    pa.array([{"a": 1}] * 6),
    pa.nulls(6),
    pa.array([1.5, 2.25, 3, 4, 5, 6.5]),
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def spoil(rng, content):
    content = bytearray(content)
    for _ in range(rng.integers(4)):
        at = rng.integers(min(len(content), pick(rng, [80, 10**6])) + 1)
        piece = pick(rng, PIECES).encode() if rng.random() < 0.8 else rng.bytes(1)
        content[at : at + pick(rng, [0, 1, 1, len(piece), 30])] = piece
    return bytes(content[: rng.integers(len(content) + 1)] if rng.random() < 0.1 else content)


def flip(rng, content):
    """Binary formats survive only damage that moves nothing."""
    content = bytearray(content)
    for at in rng.integers(len(content), size=rng.integers(3)):
        content[at] = rng.integers(256)
    return bytes(content)


def text(rng):
    content, settings, *_ = pick(rng, [*SAME.values(), *REFUSED.values()])
    settings = {key: value for key, value in settings.items() if key not in ("name", "columns")}
    return "a.csv", spoil(rng, content.encode()), settings


def archive(rng):
    with zipfile.ZipFile(file := io.BytesIO(), "w", pick(rng, [0, 8, 12, 14])) as packed:
        packed.writestr("a.csv", SAME["footer"][0])
    return "a.zip", flip(rng, file.getvalue()), {}


def stored(rng):
    times = STORED[0] if rng.random() < 0.5 else pick(rng, STORED)
    table = pa.table({"time": times, "v": pick(rng, STORED), "site": pick(rng, STORED)})
    name = pick(rng, ["a.parquet", "a.feather"])
    write = pq.write_table if name == "a.parquet" else pyarrow.feather.write_feather
    write(table, file := io.BytesIO(), compression="lz4")
    return name, flip(rng, file.getvalue()), {}


def workbook(rng):
    book = openpyxl.Workbook()
    book.active.append(["time", "v"])
    odd = ["=1+1", "#REF!", True, None, 1e308, timedelta(-1), datetime.max, TIMES[0].time()]
    for time in TIMES:
        book.active.append([cell if rng.random() < 0.9 else pick(rng, odd) for cell in (time, 1.5)])
    book.save(whole := io.BytesIO())
    with zipfile.ZipFile(whole) as parts, zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        for name in parts.namelist():
            packed.writestr(
                name, flip(rng, parts.read(name)) if "sheet" in name else parts.read(name)
            )
    return "a.xlsx", file.getvalue(), {}


def arrays(rng):
    x = rng.random((6, 3)).astype(pick(rng, ["f2", "f8", "i1", "U3", "c8"]), pick(rng, "CF"))
    if rng.random() < 0.5:
        np.save(file := io.BytesIO(), x)
        return "a.npy", spoil(rng, file.getvalue()), {}
    pick(rng, [np.savez, np.savez_compressed])(file := io.BytesIO(), X=x, y=np.arange(6) % 2)
    return "a.npz", flip(rng, file.getvalue()), {}


READERS = [
    lambda source: read_series(source, ["v"]).summary(),
    lambda source: read_series(source, [2], text=[2], growing=True, step=3_600).summary(),
    lambda source: read_series(source, [2], issued=1).summary(),
    lambda source: read_keyed(source.model_copy(update={"id": 1}), [2], text=[2]).summary(),
    lambda source: open_rows(source.model_copy(update={"vector": [2]})).load(),
]


@pytest.mark.parametrize("make", [text, archive, stored, workbook, arrays])
def test_any_input_gives_a_result_or_a_clear_error(tmp_path, make):
    outcomes = Counter()
    for seed in range(ROUNDS // (4 if make in (workbook, archive) else 1)):
        rng = np.random.default_rng(seed)
        name, content, settings = make(rng)
        (tmp_path / name).write_bytes(content)
        source = Source(
            data=tmp_path / name, **settings | (pick(rng, SETTINGS) if seed % 2 else {})
        )
        for read in READERS:
            try:
                read(source)
                outcomes["read"] += 1
            except PeerError as error:
                outcomes["refused in several lines" if "\n" in str(error) else "refused"] += 1
    assert outcomes.keys() == {"read", "refused"}
