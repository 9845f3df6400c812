"""Keeping other people's text as text."""

import re
import unicodedata

from peer.base import limits

_NAME = rf"^\w[\w .-]{{0,{limits.MAX_NAME_CHARS - 1}}}$"
NAME_RULE = (
    f"up to {limits.MAX_NAME_CHARS} letters, digits, spaces, dots, hyphens or underscores, "
    "starting with a letter or digit"
)
# These marks show nothing, so a name with one would pass for the name without it.
_UNSEEN = re.compile("[\u034f\u17b4\u17b5\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_ADDRESS = re.compile(r"(?:[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]):([0-9]{1,5})")


def is_address(address: str) -> bool:
    """Only host:port, so that a card cannot point a peer at a local socket file."""
    match = _ADDRESS.fullmatch(address)
    return match is not None and int(match[1]) < 2**16


def is_name(text: str) -> bool:
    """Letters may carry combining marks, as most scripts of Asia need, in composed form (NFC)."""
    if len(text) > limits.MAX_NAME_CHARS:
        return False
    bare = text[:1] + "".join(c for c in text[1:] if unicodedata.category(c) not in ("Mn", "Mc"))
    has_one_spelling = unicodedata.is_normalized("NFC", text) and not _UNSEEN.search(text)
    return re.fullmatch(_NAME, bare) is not None and (bare == text or has_one_spelling)


def as_name(text: str) -> str:
    """What a user typed, with accents joined to their letters where a name needs that."""
    return text if is_name(text) else unicodedata.normalize("NFC", text)


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def plain(text: str) -> str:
    """One bounded line in which no character can steer a terminal or forge a log entry."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in text[: limits.MAX_TEXT_CHARS]
    )
