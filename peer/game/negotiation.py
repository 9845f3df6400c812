"""The learner's side of the Stackelberg game: post offers, then choose among the accepted."""

from collections.abc import Sequence

import numpy as np

from peer import ladder
from peer.game.choice import choose
from peer.game.offers import Offer
from peer.game.terms import Candidate, Choice, Demand, Gain, Mechanism, Post, Round

__all__ = [
    "Candidate",
    "Choice",
    "Demand",
    "Gain",
    "Mechanism",
    "Post",
    "Round",
    "choose",
    "negotiate",
]


def negotiate(
    candidates: Sequence[Candidate],
    gain: Gain,
    demand: Demand,
    post: Post,
    rng: np.random.Generator,
    mechanism: Mechanism,
) -> list[Round]:
    """Post up to `demand.max_rounds` offers, and return them with their answers."""
    rounds: list[Round] = []
    count = len(candidates)
    for epsilon in [demand.epsilon] if demand.epsilon else [1.0, ladder.LN10, ladder.LN60]:
        for share in (1, 4, 16, 64) if count else ():
            offer = Offer(epsilon, demand.budget // (count * share), count)
            if len(rounds) < demand.max_rounds:
                rounds.append(Round(offer, tuple(post(offer))))
    return rounds
