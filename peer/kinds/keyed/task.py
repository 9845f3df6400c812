"""A learner's task on a table with ids. No query or scope depends on those ids."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from peer import ladder
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Appraisal, Ask, Measurement, Sample, Task
from peer.kinds.evidence import DUMMIES, DummyTest, Usefulness
from peer.kinds.keyed import audit, wire
from peer.kinds.keyed.effects import Effects, JointEffects
from peer.kinds.keyed.held import Seen, editions_of
from peer.kinds.keyed.labels import KeyedLabels
from peer.kinds.keyed.problem import KeyedProblem
from peer.kinds.keyed.readings import Readings
from peer.kinds.keyed.training import KeyedTraining
from peer.kinds.keyed.wire import Edition
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check

_NEGLIGIBLE_GAIN = 5e-4  # a table's gains are small beside a series'
# The shares of an edition at which a sample starts and ends. The preview comes before them.
_INSTALMENTS = ((1 / 8, 3 / 8), (3 / 8, 5 / 8), (5 / 8, 7 / 8), (7 / 8, 1))
_FEW_IDS = 0.03  # even so small a share may be explained well enough to pay
_COVERAGE_DOUBT = 0.5  # how far a table's overlap is expected to differ on the ids to score


@dataclass(frozen=True, kw_only=True)
class KeyedMeasurement(Measurement):
    seen: Seen  # of the listed edition: its preview, and what is held
    effects: Effects
    earlier: Sequence[tuple[Seen, Effects]] = ()  # the other editions that are held


class KeyedTask(Task[KeyedMeasurement]):
    def __init__(self, settings: LearnerSettings) -> None:
        self._own = KeyedProblem.read(settings)
        self._may_commission = settings.commission is not None
        self._least_gain = max(_NEGLIGIBLE_GAIN, settings.min_gain)

    def summary(self) -> dict[str, str]:
        own = self._own
        split = f"{own.training:,} rows to train on, and {len(own.y) - own.training:,} held out"
        if unknown := len(own.table.keys) - len(own.y):
            split += f"; {unknown:,} have no target, and are only predicted"
        persons = {"Persons": str(own.whose)} if own.whose else {}
        return own.table.summary() | persons | {"Split": split}

    def mismatch(self, listing: pb.Listing) -> str | None:
        if not listing.HasField("keyed_listing"):
            return f"{listing.name} is not keyed by id; have its seller publish with `id`"
        if listing.keyed_listing.coding not in wire.CODINGS:
            return f"{listing.name} has a coding that this release does not know; upgrade it"
        if (listing.commission or listing.keyed_listing.scorecard) and not self._may_commission:
            return f"{listing.name} is a score that is fitted to your labels; set `commission`"
        return None

    def wanted(self, listing: pb.Listing) -> Spans:
        """The whole edition, since any choice of slots would give the ids away."""
        return Spans.of([(listing.keyed_listing.first, listing.rows)])

    def measure(self, listing: pb.Listing, ask: Ask) -> KeyedMeasurement:
        edition = Edition.of(listing)
        if not listing.preview_epsilon:
            return self._judged(Seen.nothing(edition), [])
        preview = wire.previewed(edition, listing.preview_epsilon, ask(wire.query(edition)))
        found = [audit.occupancy(edition, preview)]
        return self._judged(Seen.nothing(edition).plus(preview), found)

    def review(self, measured: KeyedMeasurement | None, held: Holding) -> KeyedMeasurement:
        editions = editions_of(held)
        seen, earlier = measured.seen if measured else editions[-1], []
        for each in editions:
            if each.edition.draw == seen.edition.draw:
                seen |= each
            else:
                earlier.append((each, self._effects(each)))
        return self._judged(seen, measured.checks if measured else [], earlier)

    def next_sample(self, measured: KeyedMeasurement, held: Holding | None) -> Sample | None:
        edition, gain = measured.seen.edition, self.appraise([measured]).gain
        for shares in _INSTALMENTS:
            start, end = (edition.first + math.ceil(at * edition.records) for at in shares)
            spans = Spans.of([(start, end)])
            if spans and not spans.hold(measured.seen.keys).any():
                return Sample(spans, lambda rung: gain({0: rung}))
        return None

    def appraise(self, measurements: Sequence[KeyedMeasurement]) -> Appraisal:
        """A new edition is worth only what it adds to those that are held."""
        count = len(measurements)
        tables = [(each.seen, each.effects) for each in measurements]
        tables += [pair for each in measurements for pair in each.earlier if pair[0].share > 0.5]
        rungs = [seen.rung for seen, _ in tables]
        together = JointEffects([effects for _, effects in tables], rungs)
        had = dict(enumerate(rungs[count:], count))
        before = together.gain(had)
        firsts: dict[object, int] = {}
        originals = [
            firsts.setdefault((seen.edition.draw, seen.edition.centres.tobytes()), at)
            for at, (seen, _) in enumerate(tables[:count])
        ]
        return Appraisal(
            together.likeness[:count, :count],
            {at: first for at, first in enumerate(originals) if first != at},
            lambda rungs: max(together.gain({**had, **rungs}) - before, 0),
        )

    def inspect(self, measured: KeyedMeasurement, delivery: Delivery) -> list[Check]:
        records, before = wire.delivered(delivery), measured.seen
        if delivery.listing.keyed_listing.scorecard:  # it had no preview, and its count is older
            return [audit.one_draw(before, records)]
        return [
            audit.one_draw(before, records),
            audit.occupancy(before.edition, records),
            audit.as_shown(before, records, self._own),
        ]

    def train(self, holdings: Mapping[str, Holding]) -> KeyedTraining:
        return KeyedTraining(self._own, holdings)

    def labels(self) -> KeyedLabels:
        return KeyedLabels(self._own.table, self._own.labelled[: self._own.training])

    def _effects(self, seen: Seen) -> Effects:
        """The ids that have no target are those to be scored, so they count for half at least."""
        own, coverage = self._own, 1.0
        readings = seen.readings(own.ids)
        if own.to_score and readings.seen.any():
            (had, error), (has, other) = readings.overlap, seen.readings(own.to_score).overlap
            doubt = math.hypot(error, other) / max(had, _FEW_IDS) / _COVERAGE_DOUBT
            weight = max(len(own.to_score) / (len(own.to_score) + len(own.ids)), 0.5)
            coverage += weight * (max(has, 0) / max(had, _FEW_IDS) - 1) / (1 + doubt**2)
        return Effects(readings, own.errors, coverage)

    def _judged(
        self, seen: Seen, found: list[Check], earlier: Sequence[tuple[Seen, Effects]] = ()
    ) -> KeyedMeasurement:
        effects = self._effects(seen)
        top = ladder.LADDER[-1]
        test = DummyTest(
            beaten=effects.dummies_beaten,
            gain=effects.gain(seen.rung),
            ceiling=effects.gain(top) + 2 * effects.gain_error(top),
            share_seen=seen.share,
            can_refute=seen.rung >= ladder.LN10,
        )
        verdict, note = self._verdict(effects.readings, test)
        if seen.edition.coding == wire.COMMISSION:
            note = "a score that is fitted on commission has no preview"
        measures = test.measures
        if effects.readings.seen.any():
            measures["your ids held"] = float(np.clip(effects.readings.overlap[0], 0, 1))
        if (others := seen.readings(self._own.to_score)).seen.any():
            measures["ids to score held"] = float(np.clip(others.overlap[0], 0, 1))
        return KeyedMeasurement(
            checks=found,
            score=effects.coverage * effects.gain(ladder.LN10),
            score_error=effects.coverage * effects.gain_error(ladder.LN10),
            measures=measures,
            verdict=verdict,
            note=note,
            seen=seen,
            effects=effects,
            earlier=earlier,
        )

    def _verdict(self, readings: Readings, test: DummyTest) -> tuple[Usefulness, str]:
        overlap, error = readings.overlap
        if not readings.seen.any():
            return "cannot tell", "none of your ids has been looked up in it"
        if test.beaten < DUMMIES and overlap + 2 * error < _FEW_IDS:
            return "useless", (
                "its ids meet none of yours, or too few to show; "
                "check that both files spell them alike"
            )
        if (note := test.note("what was seen of it")) and overlap < 2 * error:
            note += ", and its ids may meet none of yours"
        return test.verdict(self._least_gain), note
