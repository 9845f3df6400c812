"""A market's result, told step by step for someone who has not read the papers."""

import textwrap
from collections.abc import Sequence

import click

from peer import kinds, ladder
from peer.cli import printing
from peer.learner.results import PeriodResult, Result, SellerResult
from peer.valuation.loss import Loss, Origin

_NAMES_SHOWN = 8
_SIMILAR = 0.5
_PAIRS_SHOWN = 5


def show(result: Result, *, as_json: bool) -> None:
    if as_json:
        click.echo(result.model_dump_json(indent=2))
        return
    if result.reading:
        printing.heading("Your data")
        printing.facts(result.reading)
    if result.stage == "fit":
        _holdings(result)
        return
    _measurements(result)
    if result.stage == "survey":
        _details(result)
        printing.line()
        printing.paragraph(result.headline)
        return
    _negotiation(result)
    if result.stage == "purchase":
        _pay(result)
    if result.live:
        printing.heading("Live")
        printing.paragraph(
            "Each period has a market of its own. A seller earns the price for each tick that came "
            "in time, and a bonus by its Shapley value in the forecasts."
        )
        show_periods(result.live.periods)
    _scores(result.loss)
    printing.line()
    printing.paragraph(result.headline)


def show_origins(origins: Sequence[Origin]) -> None:
    printing.table(
        ("Trained until", ">Rows", ">Alone", ">Market", ">Gain"),
        (
            (
                o.time,
                f"{o.loss.rows or 0:,}",
                f"{o.loss.alone:.4g}",
                f"{o.loss.market:.4g}",
                f"{o.loss.gain:.1%} ± {o.loss.gain_error:.1%}",
            )
            for o in origins
        ),
    )


def show_periods(periods: Sequence[PeriodResult]) -> None:
    printing.table(
        (">Period", "Ends", ">Ticks", ">ε", ">Price", ">Gain", ">Spent", ">Budget", "Sellers"),
        (
            (
                str(period.number),
                period.end,
                f"{period.ticks:,}",
                ladder.label(period.epsilon) if period.epsilon else "",
                "" if period.price is None else f"{period.price:,.2f}",
                f"{period.loss.gain:.1%}" if period.loss else "",
                f"{period.spent:,.2f}",
                f"{period.budget:,.2f}",
                _names([seller.name for seller in period.sellers if seller.ticks]),
            )
            for period in periods
        ),
    )


def _names(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "") or "nobody"


def _ranked(result: Result) -> list[SellerResult]:
    return sorted(result.sellers, key=lambda seller: (seller.rank is None, seller.rank or 0))


def _measurements(result: Result) -> None:
    printing.heading("Measure and audit")
    printing.paragraph(
        "Each seller shows a noised preview for free. "
        f"{kinds.named(result.kind).score_means} Gain is the "
        "share of the learner's loss that it alone should remove, at its preview's ε."
    )
    printing.table(
        (">Rank", "Seller", ">Score", ">Gain", "Audit", "Verdict", "Note"),
        (
            (
                str(seller.rank or ""),
                seller.name,
                ""
                if seller.score is None or seller.audit == "failed"
                else f"{seller.score:.3f} ± {seller.score_error:.3f}",
                "" if seller.predicted_gain is None else f"{seller.predicted_gain:.1%}",
                "not measured" if seller.audit == "passed" and not seller.verdict else seller.audit,
                (seller.verdict or "") * (seller.audit == "passed"),
                seller.note,
            )
            for seller in _ranked(result)
        ),
    )
    names, matrix = result.similarity.names, result.similarity.matrix
    pairs = [(matrix[i][j], names[j], names[i]) for i in range(len(names)) for j in range(i)]
    alike = [pair for pair in sorted(pairs, reverse=True)[:_PAIRS_SHOWN] if pair[0] >= _SIMILAR]
    if alike:
        listed = "; ".join(f"{first} and {second} ({value:.2f})" for value, first, second in alike)
        printing.paragraph(f"Most alike, so each adds less beside the other: {listed}.")


def _scores(loss: Loss | None) -> None:
    if loss and len(loss.scores) > 1:
        printing.heading("Scores" + f" on {loss.rows or 0:,} held-out rows" * bool(loss.rows))
        printing.table(
            ("Metric", ">Alone", ">Market"),
            ((key, f"{s.alone:.4g}", f"{s.market:.4g}") for key, s in loss.scores.items()),
        )


def _holdings(result: Result) -> None:
    if result.sellers:
        printing.table(
            ("Seller", ">Rows held", ">Shapley"),
            ((seller.name, f"{seller.reused:,}", _shapley(seller)) for seller in result.sellers),
        )
    _scores(result.loss)
    printing.paragraph(result.headline)


def _shapley(seller: SellerResult) -> str:
    return f"{seller.shapley:.1%}" + (
        f" ± {seller.shapley_error:.1%}" if seller.shapley_error else ""
    )


def _details(result: Result) -> None:
    if measured := [seller for seller in _ranked(result) if seller.measures]:
        printing.heading("Measures")
        printing.facts(
            {
                s.name: ", ".join(f"{key} {round(x, 3) + 0:,g}" for key, x in s.measures.items())
                for s in measured
            }
        )
    for seller in result.sellers:
        if seller.terms:
            printing.heading(f"Terms of use of {seller.name}")
            for line in seller.terms.splitlines():
                for part in textwrap.wrap(line) or [""]:
                    printing.line(f"| {part}")
    if any(seller.checks for seller in result.sellers):
        _checks(result)


def _checks(result: Result) -> None:
    printing.heading("Checks")
    printing.table(
        ("Seller", "Check", "Outcome", "Evidence"),
        (
            (
                seller.name if check is seller.checks[0] else "",
                check.name,
                check.verdict,
                check.evidence,
            )
            for seller in _ranked(result)
            for check in seller.checks
        ),
    )


def _negotiation(result: Result) -> None:
    if not result.negotiation:
        return
    printing.heading("Negotiate")
    printing.paragraph(
        "The learner offers every seller the same price for the same privacy loss ε (higher means "
        "less noise), to contract at most N of them. Sellers only say yes or no."
        + any(seller.reused or seller.sampled for seller in result.sellers)
        * " Each is paid only for its share of that price that the learner does not hold."
    )
    chosen = result.plan.round if result.plan else None
    printing.table(
        (">Round", ">ε", ">Price", ">N", "Accepted by", ""),
        (
            (
                str(number),
                ladder.label(played.epsilon),
                f"{played.price:,.2f}",
                str(played.max_sellers),
                _names(played.accepted),
                "<- best deal" if number == chosen else "",
            )
            for number, played in enumerate(result.negotiation, 1)
        ),
    )


def _pay(result: Result) -> None:
    contracted = [seller for seller in _ranked(result) if seller.deal or seller.ticks]
    if not contracted:
        return
    is_live = result.live is not None
    printing.heading("Pay")
    printing.paragraph(
        "A sound delivery earns the price. A seller's Shapley value is the share of the loss on "
        "held-out data that it removed, averaged over every order of joining."
        + bool(result.bonus_rate)
        * " It divides the bonus, which is on the new gain less its standard error."
        + is_live * " Pay is for the history and all periods. Shapley values are of the live ticks."
    )
    printing.table(
        (
            "Seller",
            "Delivery",
            ">Shapley",
            ">Price",
            ">Bonus",
            ">Amount",
            *[">Live ticks"] * is_live,
        ),
        (
            (
                seller.name,
                seller.audit + " (sample)" * (seller.sampled and not seller.bought),
                _shapley(seller),
                *(f"{x:,.2f}" for x in (seller.paid - seller.bonus, seller.bonus, seller.paid)),
                *[f"{seller.ticks or 0:,}"] * is_live,
            )
            for seller in contracted
        ),
    )
