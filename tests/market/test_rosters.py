import base64
import json
import time

import pytest
from click.testing import CliRunner

from peer import Peer
from peer.base import clock, limits
from peer.base.errors import InputError, PeerError, VerificationError
from peer.cli.main import cli
from peer.home import membership
from peer.protocol import cards, rosters
from peer.protocol.cards import Identity
from peer.v1 import roster_pb2
from tests.support import edit_settings, free_port

DAY = 86_400 * limits.MICROS_PER_SECOND


def run(peer, *arguments):
    words = [*map(str, arguments), "--home", str(peer.home.path)]
    return CliRunner().invoke(cli, words, catch_exceptions=False).stdout


def member(market, name, *, serve=True):
    peer = market.peer(name, address=f"127.0.0.1:{free_port()}")
    (market.folder / f"{name}.card").write_text(peer.card().to_json())
    if serve:
        market.start(peer)
    return peer


def names(peer):
    return {card.name for card in peer.trusted()}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_refused(market, caller, callee):
    try:
        market.client(callee, caller).listings()
    except PeerError as error:
        return "trust" in str(error)
    return False


@pytest.fixture
def signer(market):
    return market.peer("signer")


@pytest.mark.slow
def test_twenty_daemons_follow_one_roster(market, signer):
    folder, file = market.folder, market.folder / "market.roster"
    peers = [member(market, f"p{number:02}") for number in range(20)]
    run(signer, "roster", *sorted(folder.glob("*.card")), "-o", file)
    for peer in peers:
        assert signer.card().id in run(peer, "join", file, "--yes")
    everyone = {peer.card().name for peer in peers}
    assert all(names(peer) == everyone - {peer.card().name} for peer in peers)

    # The signer tells nobody: one member is handed the file, and the daemons do the rest.
    newcomer, (leaver, renewer, *stayers) = member(market, "new"), peers
    second = signer.roster(newcomer.card(), remove=["p00"])
    newcomer.join(second)
    stayers[0].join(second)
    until(lambda: all(peer.rosters()[0].version == 2 for peer in peers))
    assert not leaver.trusted()
    assert "not on version 2" in leaver.status().blocks[0].cause

    with Peer(renewer.home.path) as operator:
        renewed = operator.renew().certificate
    renewer.health()
    others = [newcomer, *stayers]
    until(lambda: all(peer.home.trust.find("p01").certificate == renewed for peer in others))
    assert newcomer.browse().unreachable == {}
    assert renewer.browse().unreachable == {}
    assert all(is_refused(market, leaver, peer) for peer in stayers[:3])


def test_a_signer_with_no_daemon_sends_each_version_and_sees_no_listing(market, signer, refused):
    seller, file = market.seller("farm"), market.folder / "market.roster"
    other = member(market, "other")
    for peer in (seller, other, market.learner):
        peer.join(signer.roster(seller.card(), other.card(), market.learner.card()))
    said = json.loads(run(signer, "roster", "--remove", "other", "-o", file, "--json"))
    assert (said["version"], list(said["not_reached"])) == (4, ["learner"])
    assert (names(seller), names(other), names(signer)) == ({"learner"}, set(), set())
    for outsider in (signer, other):
        with refused("UNTRUSTED"):
            market.client(seller, outsider).listings()
    # A learner with no daemon asks before it shops.
    assert [x.seller for x in market.learner.browse().listings] == ["farm"]
    assert names(market.learner) == {"farm"}


def test_a_signers_daemon_serves_the_roster_and_nothing_else(market, refused):
    signer, farm = member(market, "signer"), member(market, "farm", serve=False)
    farm.join(signer.roster(farm.card()))
    signer.roster(market.learner.card(), keep=True)
    farm.spread()
    assert names(farm) == {"learner"}
    with refused("UNTRUSTED"):
        market.client(signer, farm).listings()


def test_a_forged_expired_or_rolled_back_roster_is_refused_by_name(market, signer, monkeypatch):
    learner, mallory, file = market.learner, market.peer("mallory"), market.folder / "roster"
    first, second = signer.roster(learner.card()), signer.roster(learner.card(), days=1)
    learner.join(second)

    widened = roster_pb2.Roster.FromString(second.signed.roster)
    widened.members.append(mallory.card().signed)
    widened.version += 1
    content = widened.SerializeToString()
    signature = mallory.home.identity.sign(b"peer.v1.Roster:" + content)
    forged = roster_pb2.SignedRoster(roster=content, signature=signature)
    document = json.loads(second.to_json())
    resigned = document | {"signed": base64.b64encode(forged.SerializeToString()).decode()}
    for text, complaint in (
        (json.dumps(resigned), "roster market is forged: signer did not sign it"),
        (json.dumps(document | {"version": 9}), "version 2 of signer's roster market is forged"),
        (first.to_json(), "version 1 of signer's roster market is rolled back"),
        (learner.card().to_json(), "not a roster"),
    ):
        file.write_text(text)
        with pytest.raises(VerificationError, match=complaint):
            run(learner, "join", file, "--yes")
    # Nor does any of them come in over the wire, nor a roster that was never joined.
    strange = mallory.roster(learner.card(), mallory.card())
    for signed in (forged, first.signed, strange.signed):
        membership.absorb(learner.home, mallory.card(), roster_pb2.News(rosters=[signed]))
    assert [(held.signer, held.version) for held in learner.rosters()] == [("signer", 2)]
    assert not learner.trusted()

    learner.leave("market")
    with pytest.raises(VerificationError, match="rolled back"):
        learner.join(first)
    later = clock.now() + 2 * DAY
    monkeypatch.setattr(clock, "now", lambda: later)
    with pytest.raises(VerificationError, match="version 2 of signer's roster market expired"):
        learner.join(second)


def test_joining_asks_first_and_needs_a_place_on_the_roster(market, signer):
    farm, file = market.peer("farm"), market.folder / "roster"
    file.write_text(signer.roster(market.learner.card(), farm.card()).to_json())
    with pytest.raises(InputError, match="--yes"):
        run(farm, "join", file)
    with pytest.raises(InputError, match="not on version 1"):
        market.peer("stranger").join(file)
    assert not farm.trusted()


def test_an_expired_roster_trusts_nobody_until_its_next_version_spreads(
    market, signer, monkeypatch
):
    farm, learner = member(market, "farm"), market.learner
    first = signer.roster(farm.card(), learner.card(), days=1)
    for peer in (farm, learner):
        peer.join(first)
    assert not is_refused(market, learner, farm)
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + 2 * DAY)
    assert is_refused(market, learner, farm)
    assert "expired" in learner.status().blocks[0].cause
    signer.roster(keep=True)
    signer.spread()
    assert learner.browse().unreachable == {}
    assert names(learner) == {"farm"}


def test_the_owners_own_word_outranks_a_roster(market, signer):
    learner, barred, kept = market.learner, market.peer("barred"), market.peer("kept")
    learner.trust(kept.card())
    learner.join(signer.roster(learner.card(), barred.card(), kept.card()))
    learner.untrust("barred")
    learner.join(signer.roster(remove=["kept"]))
    assert names(learner) == {"kept"}
    assert barred.card().certificate_pem not in learner.home.trust.by_certificate()
    learner.trust(barred.card())
    learner.leave("market")
    assert names(learner) == {"kept", "barred"}


def test_a_name_on_an_access_list_lets_in_nobody_who_merely_chose_it(market, signer):
    seller = market.seller("farm", may_measure=["learner", "lab"], may_buy=["learner", "lab"])
    lab = market.peer("lab")
    with Peer.init(market.folder / "twin", name="learner") as twin:
        seller.join(signer.roster(seller.card(), lab.card(), twin.card()))
        assert names(seller) == {"learner", "lab", f"learner-{twin.card().id[:8]}"}
        seen = [len(market.client(seller, peer).listings()) for peer in (market.learner, lab, twin)]
    assert seen == [1, 0, 0]
    assert lab.card().id in seller.status().blocks[0].remedy
    edit_settings(seller, '"lab"', f'"{lab.card().id}"')
    assert market.client(seller, lab).listings()[0].for_sale


@pytest.mark.slow
def test_a_renewal_needs_no_restart_and_no_roster(market):
    seller = market.seller("farm", live=True)
    other = member(market, "other")
    seller.trust(other.card())
    other.trust(seller.card())
    stale = seller.card()
    run(seller, "renew")
    assert "Not reached: learner." in run(seller, "renew")
    seller.health()
    with seller.daemon() as daemon:
        assert daemon.append("x", [clock.to_datetime(clock.now())], [1]) == 1
    assert len(other.browse().listings) == 1
    assert not other.home.trust.renew(stale)


def test_a_card_from_the_network_renames_nobody_and_brings_no_stranger(market):
    seller, trust = market.seller("farm", serve=False), market.learner.home.trust
    own = seller.home.identity
    assert not trust.renew(cards.issue(own, "bank", "example.org:1", clock.now()))
    assert not trust.renew(market.peer("stranger").card())
    moves = [trust.renew(cards.issue(own, "farm", f"a:{n}", clock.now())) for n in range(1, 31)]
    assert moves == [True] * 24 + [False] * 6


def test_a_restored_signer_goes_on_from_the_version_that_its_members_hold(market, signer):
    farm = member(market, "farm")
    farm.join(signer.roster(farm.card()))
    signer.backup(market.folder / "signer.tar")
    farm.join(signer.roster(market.learner.card(), keep=True))
    with Peer.restore(market.folder / "signer.tar", market.folder / "again") as restored:
        third = restored.roster(keep=True)
    assert (third.version, len(third.members)) == (3, 2)
    assert rosters.from_json(third.to_json()) == third


def test_two_members_of_one_name_cannot_be_signed(market, signer):
    with (
        Peer.init(market.folder / "twin", name="LEARNER") as twin,
        pytest.raises(VerificationError, match="two members are named"),
    ):
        signer.roster(market.learner.card(), twin.card())
    assert not signer.rosters()


def test_browsing_shows_each_listing_and_draws_no_preview(market):
    terms = {"description": "Power\x1b[2J at the gate", "terms": "No resale."}
    seller = market.seller("farm", peer_settings={"currency": "EUR"}, **terms)
    market.seller("gone", serve=False)
    found = json.loads(run(market.learner, "browse", "--json"))
    (listing,) = found["listings"]
    assert (
        listing | {"columns": ["x"], "rows": 4000, "step": "1 hour", "currency": "EUR", **terms}
        == listing
    )
    assert (listing["first"], listing["last"]) == ("2024-01-01T00:00:00Z", "2024-06-15T15:00:00Z")
    assert list(found["unreachable"]) == ["gone"]
    shown = run(market.learner, "browse", "farm")
    assert "at the gate" in shown
    assert "\x1b" not in shown
    assert seller.home.ledger.count("measured") == 0


@pytest.mark.slow
def test_a_daemon_answers_the_members_of_the_largest_roster(market, signer):
    """It pins every member's certificate, which is more than older gRPC can shake hands with."""
    seller, now = member(market, "farm"), clock.now()
    others = [
        cards.issue(Identity.generate(now), f"member {number}", "", now)
        for number in range(rosters.MAX_MEMBERS - 2)
    ]
    seller.join(signer.roster(*others, seller.card(), market.learner.card()))
    assert market.client(seller).listings() == []


def on_a_roster(market, signer, **terms):
    """A seller, and a learner with no address, whom only a roster of one day brings together."""
    farm = member(market, "farm")
    roster = signer.roster(farm.card(), market.learner.card(), **{"days": 1} | terms)
    for peer in (farm, market.learner):
        peer.join(roster)
    return farm


def test_a_clock_that_jumps_past_an_expiry_and_back_locks_nobody_out(market, signer, monkeypatch):
    farm, now = on_a_roster(market, signer), clock.now
    with monkeypatch.context() as jumped:
        jumped.setattr(clock, "now", lambda: now() + 2 * DAY)
        assert is_refused(market, market.learner, farm)
        assert not market.learner.trusted()
    assert not is_refused(market, market.learner, farm)
    assert names(market.learner) == {"farm"}


def test_every_command_that_an_expired_roster_hinders_names_it(market, signer, monkeypatch, caplog):
    on_a_roster(market, signer)
    shop, now, learner = market.seller("shop"), clock.now, market.learner
    learner.untrust("shop")
    cause = "roster market expired.*signer runs `peer roster"
    monkeypatch.setattr(clock, "now", lambda: now() + 2 * DAY)
    for action in (market.buy, lambda: market.buy(sellers=["farm"]), learner.browse):
        with pytest.raises(InputError, match=cause):
            action()
    with pytest.raises(PeerError, match=cause):
        run(learner, "settle")
    assert "No peer is trusted yet" not in run(learner, "trust")
    learner.trust(shop.card())
    assert [listing.seller for listing in learner.browse().listings] == ["shop"]
    assert "roster market expired" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("both", [False, True])
def test_a_learner_with_no_address_follows_a_sellers_renewals(market, signer, both):
    farm = on_a_roster(market, signer)
    for peer in (farm, farm, *[market.learner] * both):
        peer.renew()
    assert market.learner.browse().unreachable == {}
    assert market.learner.home.trust.find("farm").certificate == farm.card().certificate


@pytest.mark.slow
def test_a_stranger_at_a_sellers_address_is_not_taken_for_its_renewal(market, signer):
    farm = on_a_roster(market, signer)
    market.stop(farm)
    stranger = market.peer("stranger", address=farm.card().address)
    stranger.trust(market.learner.card())
    market.start(stranger)
    assert "does not hold the certificate" in market.learner.browse().unreachable["farm"]
    assert market.learner.home.trust.find("farm").certificate == farm.card().certificate
