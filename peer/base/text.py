"""Keeping other people's text as text."""

import re

from peer.base import limits

_NAME = rf"^\w[\w .-]{{0,{limits.MAX_NAME_CHARS - 1}}}$"
NAME_RULE = (
    f"up to {limits.MAX_NAME_CHARS} letters, digits, spaces, dots, hyphens or underscores, "
    "starting with a letter or digit"
)
_ADDRESS = re.compile(r"(?:[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]):([0-9]{1,5})")


def is_address(address: str) -> bool:
    """Only host:port, so that a card cannot point a peer at a local socket file."""
    match = _ADDRESS.fullmatch(address)
    return match is not None and int(match[1]) < 2**16


def is_name(text: str) -> bool:
    return re.fullmatch(_NAME, text) is not None


def plain(text: str) -> str:
    """One bounded line in which no character can steer a terminal or forge a log entry."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in text[: limits.MAX_TEXT_CHARS]
    )
