"""Asking many peers at once, where one that fails must not stop the others."""

from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from peer.base import limits
from peer.base.errors import PeerError, ProtocolError, UnreachableError
from peer.protocol.cards import Card
from peer.protocol.refusal import RefusalError

Answer = TypeVar("Answer")


def ask_each(
    ask: Callable[[Card], Answer], cards: Sequence[Card]
) -> list[tuple[Card, Answer | PeerError]]:
    """Each card, with its peer's answer or fault. A fault of this home's own is raised."""

    def outcome(card: Card) -> Answer | PeerError:
        try:
            return ask(card)
        except (UnreachableError, RefusalError, ProtocolError) as error:
            return error

    with futures.ThreadPoolExecutor(limits.LEARNER_THREADS) as pool:
        return list(zip(cards, pool.map(outcome, cards), strict=True))
