import unicodedata

import pytest

from peer.base import text


@pytest.mark.parametrize("name", ["मौसम", "வானிலை", "ไฟฟ้า", "Zürich", "\u212bs", "a_1 .-"])
def test_a_name_may_be_in_any_script(name):
    assert text.is_name(name)
    assert text.as_name(name) == name


@pytest.mark.parametrize(
    "name", ["\u0301a", "a\ufe0f", "a\u034f", "a\u200d", "a\n", "", "म" + "ौ" * 64]
)
def test_a_name_hides_nothing(name):
    assert not text.is_name(text.as_name(name))


def test_an_accent_has_one_spelling():
    apart = unicodedata.normalize("NFD", "Zürich")
    assert not text.is_name(apart)
    assert text.as_name(apart) == "Zürich"
