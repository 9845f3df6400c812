"""Publishing a million embeddings from disk, beside NumPy's X.T @ X on the same rows in memory."""

import itertools
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from peer import Peer
from scripts.benchmarks.harness import embeddings
from scripts.benchmarks.table import Row, duration, figure, medians, megabytes, seconds_of
from scripts.benchmarks.usage import usage

ROWS, DIMENSION, SHARDS = 1_000_000, 512, 8
REPEATS = 3
MOST_TIMES, MOST_BYTES = 2, 10**9


def write_shards(folder, x, y):
    folder.mkdir()
    for number, (rows, labels) in enumerate(
        zip(*(np.array_split(a, SHARDS) for a in (x, y)), strict=True)
    ):
        vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), x.shape[1])
        table = pa.table({"vector": vectors, "label": labels})
        pyarrow.parquet.write_table(table, folder / f"{number}.parquet", use_dictionary=False)


def rows(folder, count=ROWS):
    x, y = embeddings(count, DIMENSION, seed=0)
    homes = (folder / f"home{number}" for number in itertools.count())

    def publish(path, *options):
        Peer.init(home := next(homes), name="seller").close()
        return usage("publish", path, "--epsilon", 8, "--yes", "--home", home, *options)

    def compared(form, path, *options, repeats=REPEATS, has_target=True):
        turns = [(publish(path, *options), seconds_of(lambda: x.T @ x)) for _ in range(repeats)]
        ours = statistics.median(used.seconds for used, _ in turns)
        numpy = statistics.median(seconds for _, seconds in turns)
        peak = max(used.peak_bytes for used, _ in turns)
        return Row(
            f"`peer publish`, {count:,} × {DIMENSION} float32, {form}",
            f"{duration(ours)}, {megabytes(peak)}",
            f"`X.T @ X`: {duration(numpy)}",
            f"{figure(ours / numpy)}× its time",
            f"{MOST_TIMES}× at most, under {megabytes(MOST_BYTES)}" * has_target,
            ours <= MOST_TIMES * numpy and peak < MOST_BYTES if has_target else None,
        )

    def from_python(path):
        def publish_here():
            with Peer.init(next(homes), name="seller") as seller:
                seller.publish(data=path, epsilon=8)

        ours, numpy = medians(publish_here, lambda: x.T @ x, repeats=REPEATS)
        return Row(
            "`Peer.publish()`, the same file",
            duration(ours),
            f"`X.T @ X`: {duration(numpy)}",
            f"{figure(ours / numpy)}× its time",
            f"{MOST_TIMES}× at most",
            ours <= MOST_TIMES * numpy,
        )

    np.save(path := folder / "rows.npy", x)
    yield compared(".npy", path)
    yield from_python(path)
    path.unlink()
    np.savez(path := folder / "rows.npz", X=x, y=y)
    yield compared(".npz with 10 classes", path)
    path.unlink()
    write_shards(path := folder / "shards", x, y)
    yield compared(
        f"{SHARDS} Parquet shards", path, "--label", "label", repeats=1, has_target=False
    )
