"""Time the file readers on generated files: python -m scripts.benchmarks.files SCRATCH_FOLDER

Each case runs in a new process, and its CPU time includes imports. The files take 9 GB.
"""

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

DIMENSION = 512
SERIES = "from peer.data.series import Source, read_series\nread_series(Source(data=path), ['a'])"
PANDAS = "import pandas as pd\npd.to_datetime(pd.read_csv(path{}).time{})"
ROWS = "from peer.data.rows import *\nfor _ in open_rows(Source(data=path)).batches(): pass"
REPORT = """
import re, time
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(f"{time.process_time():6.2f} s {int(peak) / 1000:6.0f} MB")
"""


def make_series(folder: Path, rows: int) -> None:
    times = np.datetime64("2001-01-01T00:00") + np.arange(rows) * np.timedelta64(10, "m")
    values = np.random.default_rng(0).random(rows).round(4)
    pairs = list(zip(times.tolist(), map(str, values), strict=True))
    iso = "".join(f"{time:%Y-%m-%dT%H:%M}Z,{value}\n" for time, value in pairs)
    german = "".join(f"{time:%d.%m.%Y %H:%M};{value.replace('.', ',')}\n" for time, value in pairs)
    (folder / f"iso-{rows}.csv").write_text("time,a\n" + iso)
    (folder / f"german-{rows}.csv").write_text("time;a\n" + german)


def make_rows(folder: Path, rows: int) -> None:
    x = np.random.default_rng(0).random((rows, DIMENSION), np.float32)
    np.save(folder / "rows.npy", x)
    np.savez(folder / "rows.npz", X=x, y=np.arange(rows) % 10)
    np.savez_compressed(folder / "tenth-packed.npz", X=x[: rows // 10])
    lists = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), DIMENSION)})
    pyarrow.parquet.write_table(lists, folder / "lists.parquet", use_dictionary=False)
    wide = pa.table({f"f{at}": column for at, column in enumerate(x[: rows // 10].T)})
    pyarrow.parquet.write_table(wide, folder / "tenth-wide.parquet")
    pyarrow.csv.write_csv(wide, folder / "tenth.csv")


def run(reader: str, path: Path, code: str) -> None:
    print(f"{path.name:22}{reader:12}", end="", flush=True)
    subprocess.run([sys.executable, "-c", f"path = {str(path)!r}\n{code}{REPORT}"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "tenth.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make_series(folder, 25_000)
        make_series(folder, 1_000_000)
        make_rows(folder, 1_000_000)
    german = PANDAS.format(", sep=';', decimal=','", ", format='%d.%m.%Y %H:%M'")
    for rows in (25_000, 1_000_000):
        for name, peer in (("iso", PANDAS.format("", "")), ("german", german)):
            run("peermarket", folder / f"{name}-{rows}.csv", SERIES)
            if find_spec("pandas"):
                run("pandas", folder / f"{name}-{rows}.csv", peer)
    run("numpy.load", folder / "rows.npz", "import numpy\nnumpy.load(path)['X']")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(("rows", "lists", "tenth")):
            run("peermarket", path, ROWS)


if __name__ == "__main__":
    main()
