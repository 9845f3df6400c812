"""A learner's task on rows: measure sellers blindly, audit them, and train on their moments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from peer import ladder
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.layout import listed
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Appraisal, Ask, Sample, Task
from peer.kinds.rows import KIND, audit, gain
from peer.kinds.rows.released import View
from peer.kinds.rows.space import Examples
from peer.kinds.rows.survey import FULL_PURITY, RowMeasurement, Surveyor
from peer.kinds.rows.training import LEAST_ROWS, RowProblem, RowTraining
from peer.kinds.rows.wire import RowDescription, delivered, purchase, space_mismatch
from peer.models.objectives import Objective
from peer.protocol.arrays import pack, unpack
from peer.protocol.scopes import EVERYTHING, Spans
from peer.v1 import market_pb2 as pb
from peer.v1 import rows_pb2
from peer.valuation.checks import Check, Verdict

_CHANCE_OF_USE = 0.5  # of a listing whose preview cannot tell


class RowTask(Task[RowMeasurement]):
    def __init__(self, settings: LearnerSettings, seed: int) -> None:
        self._settings, examples = settings, Examples.read(settings)
        objective = Objective.of(settings.metric, len(examples.classes), tuple(settings.quantiles))
        self._problem = RowProblem(examples, settings.model, objective, settings.holdout)
        self._training = self._problem.training
        if (left := len(self._training.own.y)) < LEAST_ROWS:
            raise InputError(
                f"{settings.data} leaves {left} rows for training; "
                f"add rows or lower `holdout` to leave {LEAST_ROWS} or more"
            )
        self._surveyor = Surveyor(self._training, settings.directions, seed)

    def summary(self) -> dict[str, str]:
        everything, held_out = self._problem.everything, self._problem.held_out
        rows = len(self._training.own.y)
        scoring = f"each of the {rows:,} rows, by a model fitted to the others"
        if held_out:
            scoring = f"{len(held_out.own.y):,} rows, by a model fitted to the other {rows:,}"
        persons = {"Persons": str(everything.persons)} if everything.persons else {}
        return {**everything.summary, **persons, "Scored on": scoring}

    def mismatch(self, listing: pb.Listing) -> str | None:
        if listing.WhichOneof("kind") not in KIND.arms:
            return "it lists columns, and this task needs rows"
        space, described = self._training.space, RowDescription.from_listing(listing)
        if space.basis is None:
            if described.schema:
                return "it lists a mixed table, and your rows are read as embeddings"
            return space_mismatch(
                (space.dimension, space.name), (described.dimension, described.space)
            )
        if described.schema is None:
            return (
                "it lists embeddings, and your rows are read as a mixed table; "
                "if they are the same embedding, list their columns in `vector`"
            )
        if not self._training.shares_columns(described.schema):
            names = [field.name for field in described.schema.fields if field.slots > 1]
            return f"it has none of your columns, but {listed(names)}; rename yours to match"
        return None

    def wanted(self, listing: pb.Listing) -> Spans:
        return EVERYTHING

    def measure(self, listing: pb.Listing, ask: Ask) -> RowMeasurement:
        described = RowDescription.from_listing(listing)
        if not listing.preview_epsilon:
            return self._surveyor.unseen(described)
        blinding = self._surveyor.blinding(described)
        offset, second = self._ask(ask, blinding.query)
        again = self._ask(ask, blinding.check_query)
        frame, noise = described.frame, described.noise(listing.preview_epsilon)
        view = View(
            blinding.basis @ frame.centre,
            frame.radius,
            offset @ blinding.mixing,
            blinding.mixing.T @ second @ blinding.mixing,
            noise.offset,
            noise.second,
        )
        checks = [
            audit.dummy_level(view, blinding.real, described.dimension, frame.step),
            audit.overlap(view, blinding.shared, *again),
            audit.feasibility(view),
        ]
        return self._surveyor.judge(described, view, checks)

    def _ask(self, ask: Ask, directions: Floats) -> tuple[Floats, Floats]:
        space, size = self._training.space.name, len(directions)
        query = rows_pb2.RowQuery(directions=pack(directions, np.float32), space=space)
        answer = ask(pb.Query(rows=query)).rows
        offset = unpack(answer.offset, np.float32, (size,), "the answer's offset")
        second = unpack(answer.second, np.float32, (size, size), "the answer's second moment")
        return offset.astype(np.float64), second.astype(np.float64)

    def review(self, measured: RowMeasurement | None, held: Holding) -> RowMeasurement | None:
        if self.mismatch(held.listing):
            return measured
        bought = purchase(held).bought
        if measured is None or measured.view is None:
            measured = self._surveyor.from_delivery(
                RowDescription.from_listing(held.listing), bought
            )
        return self._surveyor.review(measured, bought)

    def next_sample(self, measured: RowMeasurement, held: Holding | None) -> Sample | None:
        """One low rung shows the labels. A higher one would be the purchase itself."""
        if held or self._training.y is None:
            return None
        hoped = self.appraise([replace(measured, purity=FULL_PURITY)]).gain
        top = ladder.LN10
        return Sample(EVERYTHING, lambda r: _CHANCE_OF_USE * hoped({0: r}) * (r <= top), top)

    def appraise(self, measurements: Sequence[RowMeasurement]) -> Appraisal:
        surveyor = self._surveyor
        similarity = gain.similarity([surveyor.covariance(found) for found in measurements])
        copy_of = gain.copies([found.view for found in measurements])
        worths = [surveyor.worths(found) for found in measurements]
        # A survey's evidence is in squared error, or for classes in log loss.
        own, elasticity = self._training.own, 1.0
        if not own.classes:
            elasticity = self._problem.objective.elasticity(own.y, surveyor.curve.left_out[:, 0])

        def predicted(rungs: Mapping[int, float]) -> float:
            removed = surveyor.gain([worths[seller][rung] for seller, rung in rungs.items()])
            return float(1 - (1 - removed) ** elasticity)

        return Appraisal(similarity, copy_of, predicted)

    def shown_gain(self, reviewed: RowMeasurement, held: Holding, epsilon: float) -> float:
        """A survey sees only that rows are alike, so the sample is tried on the training rows."""
        predicted = self.appraise([reviewed]).gain
        carried = predicted({0: epsilon}) / (predicted({0: held.epsilon}) or math.inf)
        scores = self._training.scores({"sample": purchase(held)})
        return carried * self._problem.stacker.gain(scores) if carried else 0

    def inspect(self, measured: RowMeasurement, delivery: Delivery) -> list[Check]:
        listing, bought = measured.listing, delivered(delivery)
        blinding, step = self._surveyor.blinding(listing), listing.frame.step
        if measured.view is None:
            # With no preview to agree with, it must be possible by itself.
            level = audit.dummy_level(bought.view, listing.dimension, listing.dimension, step)
            if level.verdict is Verdict.FAILED:
                return [level]
            measured = self._surveyor.from_delivery(listing, bought)
        assert measured.view is not None
        consistent = audit.consistency(measured.view, bought, blinding.basis, blinding.real, step)
        if consistent.verdict is Verdict.FAILED:
            return [consistent]
        labels = self._surveyor.labels(measured, bought)
        return [consistent, labels] if labels else [consistent]

    def train(self, holdings: Mapping[str, Holding]) -> RowTraining:
        if self._training.y is None:
            raise InputError(
                f"{self._settings.data} has no labels to train on; set `label` or `target`"
            )
        suitable = {name: h for name, h in holdings.items() if not self.mismatch(h.listing)}
        return RowTraining(self._problem, {name: purchase(h) for name, h in suitable.items()})
