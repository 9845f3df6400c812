"""Results that no small market gives: hostile text, a hundred sellers, months of live periods."""

import numpy as np

from peer import ladder
from peer.learner.results import (
    PeriodResult,
    PeriodSeller,
    Plan,
    Result,
    RoundResult,
    SellerResult,
    Similarity,
    TracePoint,
)
from peer.live.totals import totals
from peer.models.loss import Loss
from peer.valuation.checks import Check, Verdict

MARKUP = '</svg></table><td><script>document.title="ran"</script><img src=x onerror=alert(1)>'
# A card allows only the later ones, but the page does not count on that.
NAMES = [
    '"><b>x</b>',
    r"$\frac{1}$",
    "{{ 7 * 7 }}",
    "東京風力発電所",
    "مزرعة الرياح",
    "_x",
    "W" * 64,
]


def seller(name, rank, **changes):
    fields = {
        "name": name,
        "id": f"{rank or 0:032x}",
        "listing": "x",
        "terms": "",
        "rank": rank,
        "audit": "passed",
        "note": "",
        "score": rank and 0.3 / rank**0.5,
        "score_error": 0.01,
        "measures": {},
        "checks": [],
        "predicted_gain": rank and 0.3 / rank**0.5,
        "bought": False,
        "deal": None,
        "shapley": 0,
        "shapley_error": 0,
        "paid": 0,
        "bonus": 0,
    }
    return SellerResult(**fields | changes)


def survey(names):
    factors = np.random.default_rng(0).normal(size=(len(names), 6))
    matrix = np.atleast_2d(np.corrcoef(factors)).tolist()
    return Result(
        stage="survey",
        kind="columns",
        target="power",
        value=10_000,
        budget=2_000,
        sellers=[seller(name, rank) for rank, name in enumerate(names, 1)],
        similarity=Similarity(names=names, matrix=matrix),
    )


def dry_run(names, count):
    def offer(epsilon, price, takers):
        answers = {"accepted": names[:takers], "declined": names[takers:]}
        return RoundResult(epsilon=epsilon, price=price, max_sellers=count, **answers)

    plan = Plan(
        round=2,
        sellers=names[:count],
        cost=10 * count,
        expected_bonus=25 * count,
        predicted_gain=0.4,
        gain_by_epsilon=[(rung, 0.4 * (rung / 3) ** 0.3) for rung in ladder.LADDER],
    )
    rounds = [offer(ladder.LN10, 400, count + 1), offer(3, 10, count), offer(5, 5, 0)]
    update = {"negotiation": rounds, "rounds": 3, "plan": plan, "epsilon": 3, "price": 10}
    return survey(names).model_copy(update=update | {"stage": "dry run"})


def purchase(names, count):
    """The first `count` are bought. The first has hostile terms, and the last failed its audit."""
    result = dry_run(names, count)
    sellers = [
        seller(name, rank, bought=True, deal="d", shapley=0.01, paid=10 + rank, bonus=rank)
        for rank, name in enumerate(names[:count], 1)
    ] + result.sellers[count:]
    weak = Check("labels", Verdict.NO_POWER, "too few rows")
    terms = f"{MARKUP}\nresale\u202e is barred. {'long ' * 500}The end."
    sellers[0] = sellers[0].model_copy(update={"terms": terms, "checks": [weak]})
    failed = Check("protocol", Verdict.FAILED, MARKUP)
    sellers.append(seller("liar", None, audit="failed", note=MARKUP, checks=[failed]))
    update = {"sellers": sellers, "spent": sum(s.paid for s in sellers), "purchase": "first"}
    update |= {"stage": "purchase", "loss": Loss(alone=2, market=1.5)}
    return result.model_copy(update=update)


def live(names, count, periods):
    """Weekly periods after that purchase. The second seller leaves halfway."""
    rng, start, found = np.random.default_rng(0), np.datetime64("2025-01-01T00:00:00"), []
    for number in range(periods):
        times = [f"{start + np.timedelta64(168 * number + 21 * at, 'h')}Z" for at in range(9)]
        here = [name for at, name in enumerate(names[:count]) if at != 1 or 2 * number < periods]
        weights = {f"{name}.x lag 1": 0.1 * len(name) ** 0.3 for name in here} | {
            "power lag 1": 0.8
        }
        trace = [
            TracePoint(time=time, alone=2 + wobble, market=1.6 + wobble, coefficients=weights)
            for time, wobble in zip(times[1:], rng.normal(0, 0.2, 8), strict=True)
        ]
        pay = {"id": "", "listing": "x", "deal": "d", "ticks": 168, "shapley": 0.01, "bonus": 1}
        found.append(
            PeriodResult(
                **{"number": number + 1, "start": times[0], "end": times[-1], "ticks": 168},
                **{"epsilon": 3, "price": 2, "rounds": 4, "budget": 4 * count, "scored": 168},
                spent=3 * len(here),
                covered=150,
                loss=Loss(alone=2, market=1.6),
                sellers=[PeriodSeller(name=name, paid=3, late=0, **pay) for name in here],
                trace=trace,
            )
        )
    bought = purchase(names, count)
    market = totals(found, bought.loss)
    update = {"live": market, "loss": market.loss, "spent": bought.spent + market.spent}
    return bought.model_copy(update=update)
