"""Pretrained models that turn images or texts into vectors. Needs the `embed` extra."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image, ImageOps

from peer.base.errors import InputError

_PIXEL_SETTINGS = ("size", "crop_size", "crop_pct", "resample", "image_mean", "image_std")
_PIXEL_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize")
_PROBE = "Größe: 3.5 Café, 東京!"
# The E5 family was trained with a prefix on every text, which its settings do not record. A folder
# may have any name, so a model is known by its card's title or by the digest of its weights.
_E5_TITLE = re.compile(r"^(#+|- name:) \S*\be5-(small|base|large)(?!.*instruct)", re.I | re.M)
_E5_WEIGHTS = ("1fdbec67931d",)  # e5-small-v2
_E5_PROMPT = "query: "


@dataclass(frozen=True)
class Encoder:
    family: str
    weights: str  # a SHA-256 digest
    preprocessing: str  # JSON
    encode: Callable[[Sequence[Any]], NDArray[np.float32]]
    prompt: str | None = None

    @property
    def space(self) -> str:
        """The same for one model whether it came by name or from a folder."""
        steps = hashlib.sha256(self.preprocessing.encode()).hexdigest()
        return f"{self.family[:28]}/weights-{self.weights[:12]}/prep-{steps[:8]}"


def image_encoder(model: str, bits: int, *, is_declared: bool) -> Encoder:
    """`bits` is the depth of the images that are stored in 16 bits."""
    # The package's top level offers this class only beside torchvision, which Pillow replaces.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with _loading(model, "images"):
        processor = AutoImageProcessor.from_pretrained(
            model, trust_remote_code=False, backend="pil"
        )
        network, report = transformers.AutoModel.from_pretrained(
            model, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    # A layer that the checkpoint lacks is filled at random, differently for each peer.
    absent = {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}
    if any("pooler" not in key for key in absent):
        raise InputError(f"model {model!r} lacks some of its weights; choose another --model")
    network.to("cuda" if torch.cuda.is_available() else "cpu")

    def encode(paths: Sequence[Path]) -> NDArray[np.float32]:
        pictures = [_picture(path, bits, is_declared) for path in paths]
        pixels = processor(pictures, return_tensors="pt").to(network.device)
        with torch.inference_mode():
            output = getattr(network, "get_image_features", network)(**pixels)
        pooled = None if absent else getattr(output, "pooler_output", None)
        if pooled is None:
            if output.last_hidden_state.ndim != 3:
                raise InputError(f"model {model!r} gives no vector; choose another --model")
            pooled = output.last_hidden_state[:, 0]
        return np.asarray(pooled.flatten(1).cpu())

    settings = processor.to_dict()
    steps = {key: settings[key] for key in _PIXEL_SETTINGS + _PIXEL_STEPS if settings.get(key)}
    steps["input"] = "upright RGB on white"
    return Encoder(network.config.model_type, _digest(network, absent), _json(steps), encode)


def text_encoder(model: str, prompt: str | None) -> Encoder:
    from sentence_transformers import SentenceTransformer

    with _loading(model, "texts"):
        network = SentenceTransformer(
            model, trust_remote_code=False, model_kwargs={"dtype": torch.float32}
        )
        if network.tokenizer is None:
            raise ValueError("it has no tokenizer")
        unused = {name for name, _ in network.named_parameters() if ".pooler." in name}
        weights, card = _digest(network, unused), getattr(network, "_model_card_text", None)
        if prompt is None:
            is_e5 = weights.startswith(_E5_WEIGHTS) or _E5_TITLE.search(card or "")
            prompt = _E5_PROMPT if is_e5 else network.prompts.get(network.default_prompt_name)
        vocabulary = _json(network.tokenizer.get_vocab())
        steps = {
            "modules": [type(module).__name__ for module in network],
            "pooling": [m.pooling_mode for m in network if hasattr(m, "pooling_mode")],
            "max_tokens": network.max_seq_length,
            "prompt": prompt or None,
            "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
            "probe_tokens": network.tokenizer.tokenize(_PROBE),
        }
        family = network[0].auto_model.config.model_type

    def encode(texts: Sequence[str]) -> NDArray[np.float32]:
        return np.asarray(network.encode(list(texts), prompt=prompt, show_progress_bar=False))

    return Encoder(family, weights, _json(steps), encode, prompt)


@contextmanager
def _loading(model: str, kind: str) -> Iterator[None]:
    if model.startswith((".", "/")) and not Path(model).is_dir():
        raise InputError(f"{model}: there is no such folder; check --model")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the libraries raise many kinds, with no common base
        cause = " ".join(str(error).split()).partition(". ")[0][:160]
        if "trust_remote_code" in str(error):
            cause = "it needs its own code, which is never run"
        raise InputError(
            f"model {model!r} cannot be loaded for {kind} ({cause}); "
            f"give --model the Hugging Face name or the folder of a model for {kind}"
        ) from error


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(network: Any, left_out: set[str]) -> str:
    """Of the numbers alone, as the layers' names change between versions of the libraries."""
    parts = sorted(
        hashlib.sha256(weights.detach().cpu().contiguous().numpy()).digest()
        for name, weights in network.named_parameters()
        if name not in left_out
    )
    return hashlib.sha256(b"".join(parts)).hexdigest()


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.mode in ("I", "F"):
                raise InputError(f"{path}: its pixels have no fixed range; save it as 8 or 16 bits")
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: it is damaged, too large or not an image; remove it") from error


def depth_of(path: Path) -> int:
    """The fewest bits that hold an image's pixels: cameras and scanners store 10 to 14 in 16."""
    with open_image(path) as image:
        return _depth(np.asarray(image)) if image.mode.startswith("I;16") else 8


def _depth(pixels: NDArray[np.uint16]) -> int:
    return next(bits for bits in (8, 10, 12, 14, 16) if int(pixels.max()) < 2**bits)


def _picture(path: Path, bits: int, is_declared: bool) -> Image.Image:
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip these to white
            pixels = np.asarray(image)
            if not is_declared and _depth(pixels) <= 12 < bits:  # among deeper images, or black
                bits = 12
            image = Image.fromarray((pixels >> (bits - 8)).clip(max=255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
