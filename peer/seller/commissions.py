"""Commissions on the seller's side: a score that is fitted to one learner's noised labels.

Invariants:
- a daemon only keeps the labels. It takes the operator's approval to read the true table;
- a learner has at most one draw of a listing, which is stored with that approval;
- from then on the deal cannot lapse, and its acceptance commits to that draw.
"""

import hashlib
from pathlib import Path

from peer import kinds, ladder
from peer.base import clock, limits, money
from peer.base.errors import InputError, ProtocolError
from peer.base.files import write_private, writing
from peer.home import draws
from peer.home.deals import Deal
from peer.home.home import Home
from peer.protocol import envelope
from peer.protocol.commitments import label_digest
from peer.protocol.envelope import RefusalError
from peer.protocol.states import State
from peer.seller import controls, publishing, repeats, scoping
from peer.seller.shelf import Item, Shelf
from peer.v1 import envelope_pb2 as wire
from peer.v1 import keyed_pb2
from peer.v1 import market_pb2 as pb

_LABELS_FOLDER = "labels"


def is_drawn(home: Home, deal: Deal) -> bool:
    return deal.contract.HasField("commission") and (
        deal.evidence.HasField("acceptance") or controls.is_approved(home.ledger, deal)
    )


def check_contract(item: Item, contract: pb.Contract) -> None:
    """A listing that takes commissions sells nothing else, and no other listing takes one."""
    if not contract.HasField("commission"):
        if item.listing.commission:
            raise RefusalError(wire.REASON_NOT_ALLOWED, "it sells only on commission")
        return
    if not item.listing.commission:
        raise RefusalError(
            wire.REASON_LISTING_CHANGED, "it takes no commission, or your score has been fitted"
        )
    if (
        not (contract.firm and contract.offer.HasField("scope"))
        or contract.offer.rows != item.listing.rows
        or contract.HasField("commitment")
        or len(contract.commission.labels_digest) != hashlib.sha256().digest_size
    ):
        raise ProtocolError("a commission is firm, for a scope of all records, and has a digest")


def keep_labels(home: Home, deal: Deal, table: keyed_pb2.LabelTable) -> None:
    if deal.state is not State.PROPOSED or is_drawn(home, deal):
        raise RefusalError(wire.REASON_WRONG_STATE, "the deal waits for no labels")
    is_whole = (len(table.salt), len(table.codes)) == (limits.SALT_BYTES, limits.LABEL_SLOTS)
    if not is_whole or label_digest(table) != deal.contract.commission.labels_digest:
        raise ProtocolError("the labels are not a whole table, or not those of the contract")
    kept = keyed_pb2.LabelTable(salt=table.salt, codes=table.codes)
    write_private(_labels_path(home, deal), kept.SerializeToString())


def discard_labels(home: Home, deal: Deal) -> None:
    if deal.contract.HasField("commission"):
        with writing(path := _labels_path(home, deal)):
            path.unlink(missing_ok=True)


def _labels_path(home: Home, deal: Deal) -> Path:
    """One for each learner and listing, so that contracts cannot fill the disk."""
    name = hashlib.sha256(f"{deal.peer}/{deal.contract.offer.listing}".encode()).hexdigest()
    return home.path / _LABELS_FOLDER / name


def accept(home: Home, shelf: Shelf, deal: Deal) -> Deal:
    """Sign for a commission that has been drawn. Its price is a debt from then on."""
    if deal.state is not State.PROPOSED:
        return deal
    offer = deal.contract.offer
    listed = shelf.items().get(offer.listing)
    if not (item := listed and listed.scores.get(deal.peer)):
        raise RefusalError(wire.REASON_UNKNOWN_LISTING, "the listing is no longer served")
    commitment = scoping.commit(home, deal.peer, item, offer)
    body = pb.Acceptance(deal=deal.id, held=deal.held, commitment=commitment)
    signed = envelope.sign(home.identity, deal.peer, body, envelope.new_request_id(), clock.now())
    with home.ledger.transaction():
        deal = home.deals.get(deal.id) or deal
        if deal.state is State.PROPOSED:
            deal = home.deals.move(deal, State.AGREED, pb.Receipt(acceptance=signed))
            deal = home.deals.move(deal, State.DELIVERED)
    discard_labels(home, deal)
    return deal


class Commission:
    """One that waits, with the true table read. Nothing is spent until `commit`."""

    def __init__(self, home: Home, deal: Deal) -> None:
        self._home, self.deal, name = home, deal, deal.contract.offer.listing
        self._learner = home.name_of(deal.peer)
        self._check_waits()
        settings = next((each for each in home.settings.seller if each.name == name), None)
        if settings is None or controls.is_paused(home):
            raise InputError(f"{name} is not being served, so its commission cannot be approved")
        offered = draws.blocks(home.ledger, name)[0]
        settings = controls.as_drawn(settings, offered)
        publishing.check_pinned(settings, offered)
        stored = draws.commissioned(home.ledger, name)
        served = self._served(stored)
        self._left = settings.commissions - served
        subject = draws.subject_of(name, deal.peer)
        each = repeats.loss(subject, offered.drew.epsilon, offered.drew.reading)
        self._lost_epsilon = (served - len(stored)) * each
        if self._left < 1:
            raise InputError(
                f"{name} has had all of its {settings.commissions} `commissions`; raise that in "
                "peer.toml, or --reject this one"
            )
        cap = min(settings.top_rung, offered.drew.epsilon)
        if ladder.round_down(deal.contract.offer.epsilon) > cap:
            raise InputError(f"the contract's ε is now over the cap of {name}; --reject it")
        settings = settings.model_copy(update={"epsilon": cap, "preview_epsilon": 0})
        draft = kinds.named(settings.kind_name).commissioned(settings, offered, self._labels())
        self._publication = publishing.prepare(
            home, settings, spend_again=True, draft=draft, learner=deal.peer
        )

    @property
    def total_epsilon(self) -> float:
        """On each person, over every draw that covers them, once this one is made."""
        return self._publication.total_epsilon + self._lost_epsilon

    @property
    def summary(self) -> dict[str, str]:
        bought, cap = self.deal.contract.offer.epsilon, self._publication.epsilon
        return self._publication.findings | {
            "Commission": (
                f"a score for {self._learner} alone, with its weights and your columns' names, at "
                f"ε = {ladder.label(ladder.round_down(bought))}. It is drawn once at your cap of "
                f"{ladder.label(cap)}, up to which that learner may buy more. `commissions` allows "
                f"{self._left - 1} after it"
            ),
            "Price": (
                f"{money.to_major(self.deal.contract.offer.price):,.2f}, which is owed once you "
                f"approve. It is charged in a statement when {self._learner} fetches the score. "
                "Until then `peer ledger` shows the deal as delivered, and after a day as overdue"
            ),
            **self._publication.spending,
            "Total on each person": f"ε = {self.total_epsilon:.2f}, once you approve",
        }

    def commit(self) -> Deal:
        def approve() -> None:
            self._check_waits()
            controls.decide(self._home, self.deal.id, approve=True)

        self._publication.commit(along=approve)
        return accept(self._home, Shelf(self._home), self.deal)

    def _check_waits(self) -> None:
        if all(deal.id != self.deal.id for deal in controls.waiting(self._home)):
            raise InputError(f"deal {self.deal.id[:12]} waits for no approval here")

    def _served(self, stored: list[str]) -> int:
        """A restored home knows from its deals of draws that it has lost."""
        name, home = self.deal.contract.offer.listing, self._home
        served = set(stored) | {
            deal.peer
            for deal in home.deals.all("seller")
            if deal.contract.offer.listing == name and deal.evidence.HasField("acceptance")
        }
        if self.deal.peer in served:
            raise InputError(
                f"{self._learner} has had a score of {name}, and a second would be a second draw; "
                "--reject it"
            )
        return len(served)

    def _labels(self) -> keyed_pb2.LabelTable:
        path = _labels_path(self._home, self.deal)
        table = keyed_pb2.LabelTable.FromString(path.read_bytes() if path.exists() else b"")
        if label_digest(table) != self.deal.contract.commission.labels_digest:
            raise InputError(f"{self._learner}'s labels have not come; have it repeat `peer buy`")
        return table
