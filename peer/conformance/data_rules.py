"""Rules on listings and measurements."""

from typing import Any

from peer.conformance import arms
from peer.conformance.probe import refused, require
from peer.conformance.trial import Trial, step
from peer.learner.survey import checked_listings
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb


@step
def catalog(trial: Trial) -> None:
    """Every listing's fields are in range."""
    for listing in checked_listings(trial.catalog.body):
        require(listing.longest_period >= 0, "a listing's longest_period is negative")
        require(0 <= listing.min_bonus <= 1, "a listing's min_bonus is not from 0 to 1")
        if arm := arms.of(listing):
            arm(listing)


def previews(trial: Trial) -> None:
    """A listing with no preview is shown only to a caller that asks for samples."""
    shown = trial.probe.call("Describe", pb.CatalogRequest(), pb.Catalog).reply.body.listings
    require(all(each.preview_epsilon for each in shown), "it shows one to any caller")


def unknown_listing(trial: Trial) -> None:
    """A name that is not listed is UNKNOWN_LISTING."""
    with refused(wire.REASON_UNKNOWN_LISTING, "a query for no listing"):
        trial.ask(pb.Query(listing="conformance-no-such-listing", columns={}))


def bad_queries(trial: Trial) -> None:
    """A query that does not fit the listing is refused."""
    catalog(trial)
    for reason, what, query in trial.arm.bad_queries():
        with refused(reason, what):
            trial.ask(query)


@step
def measurement(trial: Trial) -> Any:
    """A measurement has its shape, and a preview keeps to its runs."""
    catalog(trial)
    return trial.arm.measure(trial.ask)


def one_draw(trial: Trial) -> None:
    """Measuring again reads the same draw."""
    shown = measurement(trial)
    require(
        trial.arm.measures_alike(trial.ask, shown),
        "two measurements differ, so each one spends privacy",
    )


RULES = (catalog, previews, unknown_listing, bad_queries, measurement, one_draw)
