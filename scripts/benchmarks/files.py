"""The file readers, each in a new process, so that a time includes its imports."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from peer import Peer
from scripts.benchmarks.harness import embeddings
from scripts.benchmarks.table import Row, duration, faster, medians, megabytes
from scripts.benchmarks.usage import usage

ROWS, DIMENSION = 50_000, 512
OURS = "from peer.data.series import Source, read_series\nread_series(Source(data=path), ['a'])"
PANDAS = "import pandas as pd\npd.to_datetime(pd.read_csv(path, sep={!r}, decimal={!r}).time, {})"
# Each style's delimiter, decimal mark and time format.
STYLES = {
    "ISO times": (",", ".", "%Y-%m-%dT%H:%M:%S"),
    "day first, decimal commas": (";", ",", "%d.%m.%Y %H:%M"),
}


def run(path: Path, code: str) -> None:
    subprocess.run([sys.executable, "-c", f"path = {str(path)!r}\n{code}"], check=True)


def series(path: Path, count: int) -> Iterator[Row]:
    times = np.datetime64("2001-01-01T00:00") + np.arange(count) * np.timedelta64(10, "m")
    values = np.random.default_rng(0).random(count).round(4).tolist()
    for style, (delimiter, mark, time_format) in STYLES.items():
        with path.open("w") as file:
            print("time", "a", sep=delimiter, file=file)
            for time, value in zip(times.tolist(), values, strict=True):
                file.write(f"{time:{time_format}}{delimiter}{str(value).replace('.', mark)}\n")
        pandas = PANDAS.format(delimiter, mark, f"format={time_format!r}")
        ours, theirs = medians(partial(run, path, OURS), partial(run, path, pandas), repeats=3)
        yield faster(f"Reading {count:,} rows of CSV, {style}", ours, "pandas", theirs)


def tables(folder: Path) -> Iterator[Row]:
    x, y = embeddings(ROWS, DIMENSION, seed=0)
    wide = pa.table({"label": y, **{f"f{at}": column for at, column in enumerate(x.T)}})
    np.savez_compressed(folder / "rows.npz", X=x, y=y)
    pyarrow.parquet.write_table(wide, folder / "rows.parquet", use_dictionary=False)
    pyarrow.csv.write_csv(wide, folder / "rows.csv")
    forms = {"npz": "compressed .npz", "parquet": "Parquet, a column a feature", "csv": "CSV"}
    for suffix, form in forms.items():
        Peer.init(home := folder / suffix, name="seller").close()
        options = ["--epsilon", 8, "--yes", "--home", home] + ["--label", "label"] * (
            suffix != "npz"
        )
        used = usage("publish", folder / f"rows.{suffix}", *options)
        yield Row(
            f"`peer publish`, {ROWS:,} × {DIMENSION} float32, {form}",
            f"{duration(used.seconds)}, {megabytes(used.peak_bytes)}",
        )


def rows(folder: Path) -> Iterator[Row]:
    for count in (25_000, 1_000_000):
        yield from series(folder / "series.csv", count)
    yield from tables(folder)
