"""Letting an auditor recompute a purchase's gain and Shapley values, with no home and no network.

The learner hands over its data file and a pack: a ZIP archive of its pledged settings, its
reckonings, and the receipt and the delivery of every deal that its model read. It holds no key.

`check` lists, in this order, whether:
1. each reckoning is the one that was signed, and gives the amount that was paid;
2. the settings and the file are those that each contract pledged;
3. each delivery has its contract's records, and is what its seller committed to;
4. training again gives the gain, its error and the Shapley values that were signed. Another
   release may train differently, so a difference is then not judged.
"""

import base64
import json
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from peer import kinds
from peer.base import money
from peer.base.errors import InputError, ProtocolError, VerificationError
from peer.base.files import private_file
from peer.home import accounts, config, holdings
from peer.home.deals import Deal
from peer.home.events import Purchased, Reckoned
from peer.home.holdings import Delivery, Holding
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.base import Kind
from peer.learner import bonus, history
from peer.learner.history import Pledged
from peer.protocol import cards, envelope, receipts, reckoning
from peer.protocol.commitments import Committed
from peer.protocol.states import contract_in_force, deal_id
from peer.v1 import market_pb2 as pb

FORMAT = "peermarket audit pack 2"
_FORMATS = (FORMAT, "peermarket audit pack 1")  # whose reckonings are all in their settlements
_INDEX = "index.json"
# Another machine's arithmetic may move a tree's split, and so a figure, a little.
_SLACK, _SLACK_IN_ERRORS = 1e-6, 0.1


@dataclass(frozen=True)
class Finding:
    subject: str
    check: str
    holds: bool
    detail: str = ""
    judged: bool = True  # False if this release cannot tell, which is held against nobody


def write_pack(home: Home, purchase: str | None, target: Path) -> Path:
    """Return the data file that goes with the pack."""
    run = history.find(home, purchase)[0]
    reckoned = {
        deal.id: (deal, figures)
        for deal in history.deals_of(home, run.id)
        if (figures := _reckoning_of(home, deal))
    }
    if not reckoned:
        raise InputError(f"purchase {run.id} reckoned no pay under a pledge; name another")
    first, _ = next(iter(reckoned.values()))
    settled = next(entry.seq for entry in first.entries if entry.event == first.state)
    trained_on = Purchased.read(home.ledger, subject=run.id, after=settled)[0].trained_on or {}
    index = {
        "format": FORMAT,
        "pledged": asdict(history.pledged(home, run.id)),
        "holdings": trained_on,
        "audited": list(reckoned),
    }
    with private_file(target) as file, zipfile.ZipFile(file, "w") as pack:
        pack.writestr(_INDEX, json.dumps(index, indent=1))
        for name, (_, figures) in reckoned.items():
            pack.writestr(f"{name}.reckoning", figures)
        for name in (deal for own in trained_on.values() for deal in own):
            pack.writestr(f"{name}.json", accounts.receipt(home, name))
            pack.writestr(f"{name}.delivery", home.holdings.content(name))
    return history.file_of(run)


def _reckoning_of(home: Home, deal: Deal) -> bytes:
    """Empty for a deal that has none, or no pledge for it to open."""
    kept = Reckoned.read(home.ledger, subject=deal.id)
    figures = kept[-1].entry.evidence if kept else deal.settlement.reckoning.SerializeToString()
    return figures if deal.contract.pledge else b""


@dataclass(frozen=True)
class _Packed:
    evidence: pb.Receipt
    contract: pb.Contract
    settlement: pb.Settlement
    delivery: Delivery
    reckoning: pb.Reckoning
    is_signed: bool  # whether the settlement holds that reckoning, or its digest


def check(pack: Path, data: Path, model: str | None = None) -> list[Finding]:
    """`model` is the auditor's consent to import the estimator that the pack names."""
    try:
        with zipfile.ZipFile(pack) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format"] not in _FORMATS:
                raise VerificationError(f"{pack} is of another format; upgrade peermarket")
            pledged = Pledged(**index["pledged"] | {"data_digest": history.digest_of(data)})
            held = {
                str(name): {deal: _packed(archive, deal) for deal in deals}
                for name, deals in index["holdings"].items()
            }
            every = {deal: each for own in held.values() for deal, each in own.items()}
            audited = {deal: every[deal] for deal in index["audited"]}
            values, promised = json.loads(pledged.settings), pledged.message()
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        DecodeError,
        zipfile.BadZipFile,
    ) as error:
        raise VerificationError(f"{pack} is damaged, or is no audit pack ({error})") from None
    if not audited:
        raise VerificationError(f"{pack} has no deal to audit")
    settings = _settings(values, data, model)
    kind = kinds.named(settings.kind_name)
    findings = [found for deal, each in audited.items() for found in _paid(deal, each, promised)]
    findings += [_delivered(kind, deal, each) for deal, each in every.items()]
    if all(finding.holds for finding in findings):
        findings += _recomputed(kind, settings, held, audited)
    return findings


def _packed(archive: zipfile.ZipFile, deal: str) -> _Packed:
    receipt = archive.read(f"{deal}.json")
    receipts.verify(receipt)
    evidence = pb.Receipt.FromString(base64.b64decode(json.loads(receipt)["signed"]))
    if deal_id(evidence.contract) != deal:
        raise ValueError("a receipt is of another deal")
    contract = contract_in_force(evidence)
    delivery = holdings.unpacked(archive.read(f"{deal}.delivery"), contract.offer.epsilon)
    settlement = pb.Settlement.FromString(evidence.settlement.body)
    if settlement.HasField("reckoning") or f"{deal}.reckoning" not in archive.namelist():
        shown = pb.Reckoning(shapley=settlement.shapley)
        shown.MergeFrom(settlement.reckoning)
        return _Packed(
            evidence, contract, settlement, delivery, shown, settlement.HasField("reckoning")
        )
    figures = archive.read(f"{deal}.reckoning")
    is_signed = envelope.digest(figures) == settlement.reckoning_digest
    return _Packed(
        evidence, contract, settlement, delivery, pb.Reckoning.FromString(figures), is_signed
    )


def _paid(deal: str, packed: _Packed, promised: bytes) -> Iterator[Finding]:
    subject, paid = f"deal {deal[:12]}", packed.settlement.amount
    yield Finding(subject, "the reckoning is the one that was signed", packed.is_signed)
    what = "the amount follows from the reckoning"
    try:
        least = reckoning.least_amount(packed.contract, packed.reckoning)
    except ProtocolError as error:
        yield Finding(subject, what, False, str(error))
    else:
        detail = f"paid {money.to_major(paid):,.2f}, owed at least {money.to_major(least):,.2f}"
        yield Finding(subject, what, paid >= least, detail)
    what = "the file and the settings are those pledged"
    yield Finding(subject, what, packed.reckoning.pledge == promised)


def _settings(values: dict[str, object], data: Path, model: str | None) -> LearnerSettings:
    named = values.get("model", "auto")
    if named not in ("auto", "linear", "trees", model):
        raise InputError(
            f"the pack's model is {named!r:.200}, which would run that code here; "
            "to allow it, give the same in --model"
        )
    values = {"spelling": 2} | values  # release 2 did not state it
    return config.parse(LearnerSettings, values | {"data": data}, "the pack's settings")


def _delivered(kind: Kind, deal: str, packed: _Packed) -> Finding:
    subject, delivery = f"deal {deal[:12]}", packed.delivery
    committed = Committed(packed.contract) if packed.contract.HasField("commitment") else None
    if not (committed and committed.is_hashed):
        return Finding(subject, "its data is taken as given", True, "no commitment covers it")
    what = "its data is what the seller committed to"
    try:
        if (
            kind.draw_of(delivery.listing) != kind.draw_of(committed.commitment.listing)
            or not delivery.chunks
        ):
            raise ProtocolError("it is decoded by another listing, or is empty")
        for index, chunk in enumerate(delivery.chunks):
            bare = pb.Chunk()
            bare.CopyFrom(chunk)
            bare.ClearField("salt")
            last = index == len(delivery.chunks) - 1
            sealed = pb.Chunk(
                index=index, last=last, salt=chunk.salt, block=bare.SerializeToString()
            )
            committed.opened(sealed, kind)
    except ProtocolError as error:
        return Finding(subject, what, False, str(error))
    return Finding(subject, what, True)


def _recomputed(
    kind: Kind,
    settings: LearnerSettings,
    held: dict[str, dict[str, _Packed]],
    audited: dict[str, _Packed],
) -> Iterator[Finding]:
    sellers = {
        name: cards.verify(next(iter(own.values())).evidence.seller).id
        for name, own in held.items()
    }
    training = kind.task(settings, 0).train(
        {
            name: Holding(sellers[name], [each.delivery for each in own.values()], list(own))
            for name, own in held.items()
        }
    )
    shapley, loss = bonus.shapley_values(training, sellers), training.loss
    for name, own in held.items():
        for signed in (own[deal].reckoning for deal in own.keys() & audited.keys()):
            release = signed.release or "0.2.0"
            for what, stated, found in (
                ("gain", signed.gain, loss.gain),
                ("standard error", signed.gain_error, loss.gain_error),
                ("Shapley value", signed.shapley, shapley[name][0]),
            ):
                holds = abs(stated - found) <= _SLACK + _SLACK_IN_ERRORS * loss.gain_error
                detail = f"signed {stated:.2%}, found {found:.2%}"
                if holds or release == bonus.VERSION:
                    yield Finding(name, f"the {what} is as signed", holds, detail)
                else:
                    detail = f"{detail}; release {release:.20} trained it, not {bonus.VERSION}"
                    yield Finding(name, f"the {what} is not judged", True, detail, judged=False)
            detail = f"signed {signed.share:.1%} as new, {signed.weight:.1%} of it this seller's"
            yield Finding(name, "the new share is taken as given", True, detail)
