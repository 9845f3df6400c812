import base64
import json

import pytest

from peer.base.errors import VerificationError
from peer.protocol import receipts
from peer.v1 import market_pb2 as pb
from tests.support import Market


@pytest.fixture(scope="module")
def deals(tmp_path_factory):
    """Two deals' receipts, as the learner and as the seller hold them. No daemon runs any more."""
    market = Market(tmp_path_factory.mktemp("receipts"))
    with market.stack:
        seller = market.seller("farm")
        results = [market.buy(epsilon=rung).sellers[0] for rung in (2.5, 4.1)]
        return [(r, market.learner.receipt(r.deal[:8]), seller.receipt(r.deal)) for r in results]


def signed_part(content):
    return base64.b64decode(json.loads(content)["signed"])


def with_signed_part(content, signed):
    return json.dumps(json.loads(content) | {"signed": base64.b64encode(signed).decode()})


def test_both_sides_hold_a_receipt_for_the_same_facts(deals):
    result, learners, sellers = deals[0]
    receipt = receipts.verify(learners)
    assert receipt == receipts.verify(sellers)
    assert (receipt.seller, receipt.outcome) == ("farm", "settled")
    assert receipt.amount - receipt.price == pytest.approx(result.bonus)


@pytest.mark.slow
def test_no_byte_of_what_is_signed_can_change(deals):
    content = deals[0][1]
    signed = signed_part(content)
    for place in range(len(signed)):
        altered = signed[:place] + bytes([signed[place] ^ 1 << place % 8]) + signed[place + 1 :]
        with pytest.raises(VerificationError):
            receipts.verify(with_signed_part(content, altered))


def test_nothing_readable_can_change_or_be_added(deals):
    content = deals[0][1]
    document = json.loads(content)
    altered = [json.dumps(document | {key: "1"}) for key in [*document, "note"]]
    altered.append(content.replace("{", '{"amount": 1,', 1))
    altered.append(with_signed_part(content, signed_part(content) + b"\x7a\x01a"))
    for text in altered:
        with pytest.raises(VerificationError):
            receipts.verify(text)


@pytest.mark.parametrize("part", ["contract", "acceptance", "settlement", "countersignature"])
def test_true_messages_of_two_deals_make_no_receipt(deals, part):
    first, second = (pb.Receipt.FromString(signed_part(deal[1])) for deal in deals)
    getattr(first, part).CopyFrom(getattr(second, part))
    with pytest.raises(VerificationError, match="different deals"):
        receipts.to_json(first)
