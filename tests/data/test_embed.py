"""Tests that run a model need the `embed` extra, and download four models of about 100 MB each."""

import importlib.util
import json

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

from peer.base.errors import InputError
from peer.cli.embed import command
from peer.data.embed import IMAGE_MODEL, TEXT_MODEL, embed, find_images, read_texts
from peer.data.rows import open_rows
from peer.data.source import Source

needs_extra = pytest.mark.skipif(
    not importlib.util.find_spec("sentence_transformers"), reason="needs the embed extra"
)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def run(*arguments):
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    made = json.loads(result.stdout)
    file = open_rows(Source(data=made["path"]))
    assert (file.space, file.rows) == (made["space"], made["rows"])
    return file


def test_sub_folders_are_labels(tmp_path):
    touch(tmp_path, "dog/deep/1.JPG", "cat/2.jfif", "cat/._2.png", ".git/3.png", "notes.txt")
    items = find_images(tmp_path)
    assert items.origins == ["cat/2.jfif", "dog/deep/1.JPG"]
    assert (items.labels.tolist(), items.skipped) == (["cat", "dog"], 1)
    assert find_images(tmp_path / "cat").labels is None


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.txt"], "no images"),
        (["a.png", "cat/b.png"], "a.png: it has no label"),
        (["train/cat/a.png", "test/cat/b.png"], "splits, not classes"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_images(touch(tmp_path, *names))


def test_texts_come_from_lines_or_a_column(tmp_path):
    (tmp_path / "t.txt").write_bytes("\ufeffone, two\r\n\r\nthree\r\n".encode())
    items = read_texts(Source(data=tmp_path / "t.txt"), None)
    assert (items.inputs, items.origins) == (["one, two", "three"], ["line 1", "line 3"])
    (tmp_path / "t.csv").write_text('Text,mood\n"one; two,\nthree",glad\nfour,sad\n')
    items = read_texts(Source(data=tmp_path / "t.csv", label="mood"), None)
    assert (items.inputs, items.labels.tolist()) == (["one; two,\nthree", "four"], ["glad", "sad"])
    (tmp_path / "t.csv").write_text("text\nNo; never\n# one fan; truly\nGood day; all\n")
    assert len(read_texts(Source(data=tmp_path / "t.csv"), None).inputs) == 3
    (tmp_path / "t.csv").write_text("text,stars\nfine,3\nno stars here\ngood,4\nbad,1\n")
    with pytest.raises(InputError, match="line 3"):
        read_texts(Source(data=tmp_path / "t.csv", label="stars"), None)


def test_without_the_extra_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install \"\.\[embed\]\""):
        embed(Source(data=touch(tmp_path, "a.png")), tmp_path / "out.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


@needs_extra
def test_texts_match_a_direct_mean_of_tokens_and_a_folder_gives_the_same_space(tmp_path):
    import sentence_transformers
    import transformers

    texts = ["The cat sleeps.", "Shares fell sharply on Monday after the report."]
    (tmp_path / "t.csv").write_text(f"text,topic\n{texts[0]},pets\n{texts[1]},money\n")
    file = run(tmp_path / "t.csv", "--label", "topic", "-o", tmp_path / "t.npz")
    vectors, labels = file.load()
    assert [file.classes[label] for label in labels] == ["pets", "money"]
    tokens = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)(texts[0], return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(TEXT_MODEL)(**tokens).last_hidden_state
    mean = states[0].mean(0).detach().numpy()
    np.testing.assert_allclose(vectors[0], mean / np.linalg.norm(mean), atol=1e-5)

    model = sentence_transformers.SentenceTransformer(TEXT_MODEL)
    again = (tmp_path / "t.csv", "--model", tmp_path / "model", "-o", tmp_path / "u.npz")
    model.save(str(tmp_path / "model"))
    assert run(*again).space == file.space
    model.max_seq_length = 16
    model.save(str(tmp_path / "model"))
    assert run(*again).space != file.space


@needs_extra
def test_embedded_digits_can_be_told_apart(tmp_path):
    from PIL import Image

    digits = load_digits(n_class=3)
    for at, (pixels, label) in enumerate(zip(digits.images[:24], digits.target, strict=False)):
        (tmp_path / "digits" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels * 15)).save(tmp_path / "digits" / str(label) / f"{at}.png")
    file = run(tmp_path / "digits", "-o", tmp_path / "d.npz")
    assert (file.classes, file.dimension) == (("0", "1", "2"), 384)
    assert np.load(tmp_path / "d.npz")["model"] == IMAGE_MODEL
    assert cross_val_score(RidgeClassifier(), *file.load(), cv=4).mean() > 0.8


@pytest.fixture
def tiny_model(tmp_path):
    """A classifier's checkpoint, which lacks the pooling layer of the bare model."""
    import transformers

    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "model")
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32}
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(settings))
    return tmp_path / "model"


@needs_extra
def test_one_picture_gives_one_vector_however_it_is_stored_and_on_every_run(tmp_path, tiny_model):
    from PIL import Image

    folder = touch(tmp_path / "images", "notes.txt")
    pixels = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    upright = Image.Exif()
    upright[0x0112] = 6
    Image.fromarray(pixels).save(folder / "plain.png")
    Image.fromarray(pixels.astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(pixels.astype(np.uint16) * 16).save(folder / "twelve.png")
    Image.fromarray(np.rot90(pixels)).save(folder / "turned.png", exif=upright)
    Image.fromarray(np.dstack([0 * pixels, 255 - pixels])).save(folder / "clear.png")
    first, second = (run(folder, "--model", tiny_model, "-o", tmp_path / f"{n}.npz") for n in "ab")
    assert first.space == second.space
    np.testing.assert_allclose(first.load()[0], second.load()[0][[1, 2, 3, 4, 0]], atol=1e-5)
    with pytest.raises(InputError, match=r"empty\.png: it is damaged"):
        run(touch(folder, "empty.png"), "--model", tiny_model, "-o", tmp_path / "a.npz")


@needs_extra
@pytest.mark.parametrize("data", ["images", "texts.txt"])
def test_a_models_own_code_is_never_run(tmp_path, tiny_model, data):
    from PIL import Image

    Image.new("L", (8, 8)).save(touch(tmp_path / "images", "notes.txt") / "a.png")
    (tmp_path / "texts.txt").write_text("one")
    (tiny_model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
    (tiny_model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="needs its own code"):
        run(tmp_path / data, "--model", tiny_model, "-o", tmp_path / "out.npz")
    assert not (tmp_path / "ran").exists()


@needs_extra
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_deep_images_keep_their_brightness(tmp_path, tiny_model, bits):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    for folder, stored in (("8", pixels), ("deep", pixels.astype(np.uint16) << (bits - 8))):
        (tmp_path / folder).mkdir()
        Image.fromarray(stored).save(tmp_path / folder / "bright.png")
        Image.fromarray(stored // 3).save(tmp_path / folder / "dark.png")
    options = ("--model", tiny_model, "-o", tmp_path / "out.npz")
    expected = run(tmp_path / "8", *options).load()[0]
    np.testing.assert_allclose(run(tmp_path / "deep", *options).load()[0], expected, atol=1e-5)
    (tmp_path / "deep" / "bright.png").unlink()
    dark = run(tmp_path / "deep", "--bits", bits, *options).load()[0]
    np.testing.assert_allclose(dark, expected[1:], atol=1e-5)


@needs_extra
def test_a_prompt_goes_before_each_text_and_names_another_space(tmp_path):
    (tmp_path / "bare.txt").write_text("The cat sleeps.")
    (tmp_path / "typed.txt").write_text("query: The cat sleeps.")
    prompted = run(tmp_path / "bare.txt", "--prompt", "query: ", "-o", tmp_path / "a.npz")
    typed = run(tmp_path / "typed.txt", "-o", tmp_path / "b.npz")
    np.testing.assert_allclose(prompted.load()[0], typed.load()[0], atol=1e-5)
    assert prompted.space != typed.space


@needs_extra
@pytest.mark.parametrize("kept", ["card", "weights"])
def test_e5_has_its_prompt_and_space_from_a_folder_of_any_name(tmp_path, monkeypatch, kept):
    from sentence_transformers import SentenceTransformer

    (tmp_path / "t.txt").write_text("one text")
    name, source = "intfloat/e5-small-v2", Source(data=tmp_path / "t.txt")
    by_name = embed(source, tmp_path / "a.npz", model=name)
    SentenceTransformer(name).save(str(tmp_path / "mine"))
    if kept == "weights":
        (tmp_path / "mine" / "README.md").unlink()
    else:
        monkeypatch.setattr("peer.data.encoders._E5_WEIGHTS", ())
    from_folder = embed(source, tmp_path / "b.npz", model=str(tmp_path / "mine"))
    assert (from_folder.prompt, from_folder.space) == ("query: ", by_name.space)


@needs_extra
def test_a_model_that_cannot_embed_is_named_and_leaves_no_file(tmp_path):
    (tmp_path / "t.txt").write_text("one text\nand a longer one")
    with pytest.raises(InputError, match="'openai/whisper-tiny' cannot"):
        embed(Source(data=tmp_path / "t.txt"), tmp_path / "a.npz", model="openai/whisper-tiny")
    assert not (tmp_path / "a.npz").exists()
