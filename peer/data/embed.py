"""Embed a folder of images or a file of texts, into a row file that records its space."""

import importlib.util
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.data.files import reading, replacing
from peer.data.formats import open_table
from peer.data.layout import find_column
from peer.data.rows import check_classes, number_labels
from peer.data.source import Column, Source

if TYPE_CHECKING:
    from peer.data.encoders import Encoder

IMAGE_MODEL = "facebook/dinov2-small"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FORMAT_VERSION = 1

_EXTRA = ("torch", "transformers", "sentence_transformers", "PIL")
_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".jpe",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
)
_LINE_SUFFIXES = (".txt", ".text", "")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
# Texts go to the model in long runs, which it sorts by length to pad less.
_IMAGE_BATCH, _TEXT_BATCH = 16, 256


@dataclass(frozen=True)
class Items:
    inputs: list[Path] | list[str]
    origins: list[str]  # where each came from
    labels: NDArray[np.str_] | None = None
    skipped: int = 0


@dataclass(frozen=True)
class Embedded:
    path: Path
    rows: int
    dimension: int
    classes: tuple[str, ...]
    skipped: int  # files that are not images
    model: str
    prompt: str | None
    space: str


def embed(
    source: Source,
    output: Path,
    *,
    column: Column | None = None,
    model: str | None = None,
    prompt: str | None = None,
    bits: int | None = None,
) -> Embedded:
    """Embed the folder or file `source.data`. In a table, `column` holds the texts.

    `prompt` goes before each text. `bits` is the true depth of images that are stored in 16.
    """
    if output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the output is a NumPy archive; end its name with .npz")
    is_images = source.data.is_dir()
    if is_images and (column is not None or source.label is not None):
        raise InputError("a folder's labels are its sub-folders; leave out --column and --label")
    if (prompt if is_images else bits) is not None:
        raise InputError("--prompt is for texts, and --bits for images; leave out the other")
    items = find_images(source.data) if is_images else read_texts(source, column)
    model = model or (IMAGE_MODEL if is_images else TEXT_MODEL)
    arrays: dict[str, Any] = {"version": FORMAT_VERSION, "model": model, "origin": items.origins}
    classes: tuple[str, ...] = ()
    if items.labels is not None:

        def where(at: int) -> str:
            return f"{source.data}: {items.origins[at]}"

        classes, codes = number_labels(items.labels, "label", where, source)
        check_classes(classes, codes, where)
        arrays["y"] = np.array(classes)[codes]
    with replacing(output) as file, zipfile.ZipFile(file, "w") as archive:
        encoder = _load(model, items, prompt, bits)
        with archive.open("X.npy", "w", force_zip64=True) as member:
            dimension = _write_vectors(member, items, encoder, model)
        arrays |= {key: getattr(encoder, key) for key in ("space", "weights", "preprocessing")}
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(values), allow_pickle=False)
    rows = len(items.inputs)
    return Embedded(
        output, rows, dimension, classes, items.skipped, model, encoder.prompt, encoder.space
    )


def find_images(folder: Path) -> Items:
    """The images under a folder, in a fixed order, labelled by the sub-folder that holds them."""
    tops = [top for top in sorted(folder.iterdir()) if not top.name.startswith((".", "__MACOSX"))]
    # Each sub-folder is walked by itself, so that it may be a link.
    found = [path for top in tops for path in (sorted(top.rglob("*")) if top.is_dir() else [top])]
    files = [
        path.relative_to(folder)
        for path in found
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]
    images = [path for path in files if path.suffix.lower() in _IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{folder}: it holds no images; add files such as .jpg or .png")
    loose = [path for path in images if len(path.parts) == 1]
    if 0 < len(loose) < len(images):
        raise InputError(
            f"{folder / loose[0]}: it has no label, unlike the others; move it into a sub-folder"
        )
    names = [path.parts[0] for path in images]
    if {name.lower() for name in names} <= _SPLITS:
        raise InputError(
            f"{folder}: its sub-folders are splits, not classes; embed one of them, "
            f"such as {folder / names[0]}"
        )
    return Items(
        [folder / path for path in images],
        [path.as_posix() for path in images],
        None if loose else np.array(names),
        len(files) - len(images),
    )


def read_texts(source: Source, column: Column | None) -> Items:
    with reading(source):
        if column is not None or source.label is not None:
            return _read_column(source, "text" if column is None else column)
        if source.data.suffix.lower() not in _LINE_SUFFIXES:
            return _read_column(source, "text")
        content = source.data.read_text(source.encoding).removeprefix("\ufeff")
        if "\0" in content:
            raise UnicodeError
        lines = {f"line {n}": line.strip() for n, line in enumerate(content.split("\n"), 1)}
        texts = {origin: text for origin, text in lines.items() if text}
        if not texts:
            raise InputError("it holds no text; put one text on each line")
        return Items(list(texts.values()), list(texts))


def _read_column(source: Source, column: Column) -> Items:
    wanted = {"--column": column} | ({} if source.label is None else {"--label": source.label})
    table = open_table(source, list(wanted.values()))
    cells, *named = table.read([find_column(table.names, c, flag) for flag, c in wanted.items()])
    texts = [text.strip() for text in cells.texts()]
    if "" in texts:
        raise cells.error(texts.index(""), "is empty; give the row a text or remove it")
    origins = [cells.where(at) for at in range(len(texts))]
    return Items(texts, origins, np.array(named[0].texts()) if named else None)


def _load(model: str, items: Items, prompt: str | None, bits: int | None) -> "Encoder":
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise InputError(
            "embedding needs the optional packages; "
            'in the peermarket folder, run: pip install ".[embed]"'
        )
    with progress.bar(f"Loading {model}"):
        from peer.data import encoders

        paths = [path for path in items.inputs if isinstance(path, Path)]
        if not paths:
            return encoders.text_encoder(model, prompt)
        # One depth for all keeps a dark image dark. A bad file also stops the run now, not later.
        deepest = max(map(encoders.depth_of, paths))
        return encoders.image_encoder(model, bits or deepest, is_declared=bits is not None)


def _encoded(encoder: "Encoder", items: Items, part: slice, model: str) -> NDArray[np.float32]:
    inputs = items.inputs[part]
    try:
        vectors = encoder.encode(inputs).astype("<f4")
        if vectors.ndim != 2 or len(vectors) != len(inputs) or not np.isfinite(vectors).all():
            raise ValueError("it does not give one finite vector for each")
    except InputError:
        raise
    except Exception as error:  # the libraries raise many kinds, with no common base
        cause = " ".join(str(error).split()).partition(". ")[0][:160]
        raise InputError(
            f"model {model!r} cannot embed these ({cause}); give --model one that is made for "
            f"embeddings, such as {IMAGE_MODEL if isinstance(inputs[0], Path) else TEXT_MODEL}"
        ) from error
    return vectors


def _write_vectors(file: IO[bytes], items: Items, encoder: "Encoder", model: str) -> int:
    rows = len(items.inputs)
    size = _IMAGE_BATCH if isinstance(items.inputs[0], Path) else _TEXT_BATCH
    with progress.bar("Embedding", total=rows) as advance:
        for start in range(0, rows, size):
            vectors = _encoded(encoder, items, slice(start, start + size), model)
            if not start:
                shape = (rows, vectors.shape[1])
                npy.write_array_header_1_0(
                    file, {"descr": "<f4", "fortran_order": False, "shape": shape}
                )
            file.write(vectors.tobytes())
            advance(len(vectors))
    return int(shape[1])
