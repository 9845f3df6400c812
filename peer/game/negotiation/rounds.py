"""The learner's side of the Stackelberg game: post offers, and collect the answers."""

from collections.abc import Sequence

import numpy as np

from peer.game.negotiation.paper import PaperLeader
from peer.game.negotiation.planner import Planner
from peer.game.negotiation.terms import (
    Candidate,
    Demand,
    Gain,
    Mechanism,
    Post,
    Round,
    open_rungs,
)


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
    if not open_rungs(candidates, demand):
        return rounds
    leader = (PaperLeader if mechanism == "paper" else Planner)(candidates, gain, demand, rng)
    gone: set[int] = set()
    while len(rounds) < demand.max_rounds and len(gone) < len(candidates):
        offer = leader.next_offer(rounds)
        if offer is None:
            break
        answers = tuple(
            None if i in gone else answer and candidates[i].share(offer.epsilon) > 0
            for i, answer in enumerate(post(offer))
        )
        gone = {i for i, answer in enumerate(answers) if answer is None}
        rounds.append(Round(offer, answers))
    return rounds
