"""Building a live market's models from history: the learner's own, then each listing's part."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from peer import ladder
from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns.model import plan_lags
from peer.kinds.columns.wire import Description
from peer.live.forecast import window
from peer.live.forecast.forecaster import places_of
from peer.live.forecast.state import Horizon, Model, Now, Own, Plan, Supply
from peer.valuation.columns import online
from peer.valuation.columns.align import Signal
from peer.valuation.columns.design import Design, centre_and_scale

_MODEL_KEYS = {"data", "target", "features", "own_lags", "lags", "horizons", "baseline"}
_MOST_ROWS = 2**15
_FEWEST_ROWS = 20
# A table of levels is only a claim, so it may not promise more than this from a higher ε.
_MOST_REFINEMENT = 4.0

# A listing's decoded history, or else its preview, and the rung that it was drawn at.
Sample = tuple[Signal, float]


def task_of(settings: LearnerSettings) -> str:
    return settings.model_dump_json(include=_MODEL_KEYS)


def start(
    settings: LearnerSettings, live: LiveSettings, history: Signal, names: Sequence[str]
) -> tuple[Plan, Now]:
    """The learner's own models, as of the last target in its history."""
    known = history.times[~np.isnan(history.values[:, 0])]
    if len(known) < _FEWEST_ROWS:
        raise InputError(f"{settings.data} needs {_FEWEST_ROWS} rows with a target; add some")
    centre, scale = centre_and_scale(history, known[-1])
    own = Own(
        task_of(settings),
        secrets.randbits(63),
        list(names),
        history.step,
        centre.tolist(),
        scale.tolist(),
        [Horizon.of(lags, len(names)) for lags in plan_lags(settings)],
    )
    models = []
    for horizon in own.horizons:
        rows = _own_rows(own, horizon, history)[1]
        if len(rows) < _FEWEST_ROWS:
            raise InputError(f"{settings.data} is too short for its lags; add rows, or lower them")
        # All the history counts alike, and together as much as the model can remember.
        gram = rows.T @ rows / max(1, len(rows) * (1 - live.forgetting))
        system = online.penalised(gram, horizon.target)
        weights = online.fit(system, horizon.target, np.arange(horizon.target))[0]
        errors = np.abs(rows[:, -1] - rows[:, :-1] @ weights) + 1e-12
        reach = np.quantile(errors, live.coverage) / np.sqrt(np.mean(errors**2))
        models.append(Model(gram, float(reach)))
    tracks = [track_of(history.times, v) for v in ((history.values - centre) / scale).T]
    plan = Plan(own, {}, [model.gram for model in models])
    return plan, Now(int(known[-1]), tracks, models)


def track_of(times: Times, values: Floats) -> window.Track:
    known = np.flatnonzero(~np.isnan(values))[-_MOST_ROWS:]
    return window.Track(times[known].tolist(), values[known].tolist())


def supply_of(own: Own, name: str, seller: str, listing: str, listed: Description) -> Supply:
    """Only the lags that the listing publishes in time are read."""
    lags = [list(horizon.lags.in_time(listed.delay, own.step)) for horizon in own.horizons]
    behind = [lag - h.ahead for h, some in zip(own.horizons, lags, strict=True) for lag in some]
    return Supply(
        name=name,
        seller=seller,
        listing=listing,
        columns=list(listed.names),
        step=listed.step,
        phase=listed.last_time,
        lags=lags,
        behind=min(behind, default=0) * own.step,
        centres=listed.centres,
        shares=listed.shares,
        history_rows=listed.history_rows,
        rung=ladder.LADDER[0],
        listed_in=0,
    )


def admit(
    plan: Plan, newcomers: Mapping[str, Supply], samples: Mapping[str, Sample], history: Signal
) -> Plan:
    """Add listings to the models. Their samples tell how they go with what is there already."""
    entering = {key: replace(supply, rung=samples[key][1]) for key, supply in newcomers.items()}
    grown = replace(plan, supplies={**plan.supplies, **entering}, moments=[])
    shown = replace(
        grown,
        supplies={
            key: replace(supply, rung=samples[key][1]) if key in samples else supply
            for key, supply in grown.supplies.items()
        },
    )
    for place, (horizon, moments) in enumerate(zip(plan.own.horizons, plan.moments, strict=True)):
        times, own = _own_rows(plan.own, horizon, history)
        bought = []
        for key, supply in grown.supplies.items():
            at = history.moments_before(times, supply.lags[place])
            unknown = np.full((*at.shape, len(supply.columns)), np.nan)
            values = samples[key][0].read(at, plan.own.step) if key in samples else unknown
            bought.append(values.reshape(len(times), -1))
        sampled = online.estimate(own, np.hstack(bought), _change(shown, place, {})[1])
        rungs = {key: supply.rung for key, supply in grown.supplies.items()}
        sampled = online.retune(sampled, *_change(shown, place, rungs))
        grown.moments.append(online.complete(sampled, np.arange(len(moments)), moments))
    return grown


def retuned(plan: Plan, rungs: Mapping[str, float]) -> Plan:
    """The models, were these supplies bought at these rungs."""
    supplies = {key: replace(s, rung=rungs.get(key, s.rung)) for key, s in plan.supplies.items()}
    moments = [
        online.retune(gram, *_change(plan, place, rungs)) for place, gram in enumerate(plan.moments)
    ]
    return replace(plan, supplies=supplies, moments=moments)


def narrowed(plan: Plan, keys: Sequence[str]) -> Plan:
    """The models with these supplies alone, in this order."""
    kept = [places_of(plan, place, keys) for place in range(len(plan.moments))]
    return replace(
        plan,
        supplies={key: replace(plan.supplies[key]) for key in keys},
        moments=[gram[np.ix_(at, at)] for gram, at in zip(plan.moments, kept, strict=True)],
    )


def _change(plan: Plan, place: int, rungs: Mapping[str, float]) -> tuple[Floats, Floats]:
    """For each bought input at its new rung: the ratio of signal kept, and a floor on its noise."""
    ratios, noise = [np.zeros(0)], [np.zeros(0)]
    for key, supply in plan.supplies.items():
        books = supply.books()
        old, new = books[supply.rung], books[rungs.get(key, supply.rung)]
        ratio = np.minimum(new.kept / old.kept, _MOST_REFINEMENT * (new.keep / old.keep) ** 2)
        averaged = min(1, supply.step / plan.own.step)
        ratios.append(np.tile(ratio, len(supply.lags[place])))
        noise.append(np.tile(new.noise * old.kept * ratio * averaged / 2, len(supply.lags[place])))
    return np.concatenate(ratios), np.concatenate(noise)


def _own_rows(own: Own, horizon: Horizon, history: Signal) -> tuple[Times, Floats]:
    """The latest times that have a target, and their [constant, own inputs, target]."""
    design = Design(history, horizon.lags, np.array(own.centre), np.array(own.scale))
    times = design.known_times[design.allows(design.known_times)][-_MOST_ROWS:]
    return times, np.column_stack([design.own_inputs(times), design.target(times)])
