"""Each way in which a peer can fail unwatched makes an alert fire, or a timer's command fail."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from peer import Peer, PeerError
from peer.base import clock, limits
from tests.faults.test_unattended import with_own_mounts
from tests.live.test_subscription import Desk
from tests.market.test_rosters import on_a_roster, until
from tests.support import edit_settings, free_port

RULES = Path(__file__).parents[2] / "deploy" / "alerts.yaml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="it needs Prometheus")


@pytest.fixture
def later(monkeypatch):
    now = clock.now
    return lambda days: monkeypatch.setattr(
        clock, "now", lambda: now() + int(days * limits.MICROS_PER_DAY)
    )


def fetch(address, path):
    with build_opener(ProxyHandler({})).open(f"http://{address}{path}", timeout=30) as reply:
        return reply.read().decode()


def causes(cli, peer):
    """What `peer status` fails for."""
    status, out, _ = cli(peer, "status", "--json")
    found = " ".join(block["cause"] for block in json.loads(out)["blocks"])
    assert status == (3 if found else 0)
    return found


def is_ready(peer):
    try:
        peer.health()
    except PeerError:
        return False
    return True


def assert_alive_but_not_ready(cli, peer, cause):
    until(lambda: not is_ready(peer))
    status, _, err = cli(peer, "health")
    assert (status, cause in err) == (1, True)
    assert cli(peer, "health", "--alive")[0] == 0
    assert causes(cli, peer).count(cause) == 1


def test_a_restored_home_is_not_ready_until_it_is_resumed(market, cli):
    market.seller("farm", serve=False).backup(market.folder / "farm.tar")
    with Peer.restore(market.folder / "farm.tar", market.folder / "again") as farm, farm.serve():
        assert_alive_but_not_ready(cli, farm, "serves nothing")
        farm.resume()
        assert (cli(farm, "health")[0], causes(cli, farm)) == (0, "")


def test_a_roster_is_warned_of_before_it_makes_a_member_unready(market, cli, later):
    farm = on_a_roster(market, market.peer("signer"), days=90)
    assert causes(cli, farm) == ""
    later(80)
    assert "roster market expires" in causes(cli, farm)
    farm.health()
    later(91)
    assert_alive_but_not_ready(cli, farm, "roster market expired")


def test_a_live_feed_whose_file_has_gone_is_not_ready_until_it_is_back(market, cli, later):
    farm, file = market.seller("farm", live=True), market.folder / "farm.csv"
    assert causes(cli, farm) == ""
    file.rename(market.folder / "aside")
    assert_alive_but_not_ready(cli, farm, "cannot be found")
    (market.folder / "aside").rename(file)
    until(lambda: is_ready(farm))
    later(2)
    assert "x has gained no row since" in causes(cli, farm)


def test_a_learners_daemon_is_not_ready_without_its_own_file(market, cli):
    desk = Desk(market, "a", listen=f"127.0.0.1:{free_port()}")
    edit_settings(desk.me, 'name = "desk"\n', 'name = "desk"\nlive = {purchase = "load"}\n')
    market.start(desk.me)
    desk.me.health()
    desk.file.unlink()
    assert_alive_but_not_ready(cli, desk.me, "cannot be found")


def test_a_typo_in_the_settings_does_not_have_a_running_daemon_restarted(market, cli):
    farm = market.seller("farm")
    with farm.home.settings_path.open("a") as file:
        file.write("currency = EUR\n")
    assert (cli(farm, "health")[0], cli(farm, "health", "--alive")[0]) == (1, 0)
    market.stop(farm)
    assert cli(farm, "health", "--alive")[0] == 1


def test_files_that_stop_growing_fail_both_sides_though_their_timers_run(market, cli, later):
    desk = Desk(market, "a")
    desk.day(1)
    for days, status in ((1, 0), (2, 3)):
        later(days)
        assert cli(desk.me, "update")[0] == status
    assert "model load has taken no new row" in causes(cli, desk.me)
    assert "x has gained no row" in causes(cli, desk.sellers["a"])
    assert desk.day(2).gaps == []
    assert causes(cli, desk.me) + causes(cli, desk.sellers["a"]) == ""


def test_a_file_of_weekdays_has_stopped_only_once_its_weekend_is_over(market, cli, later):
    desk = Desk(market, "a")
    desk.y[~np.is_busday(desk.times.astype("M8[D]"))] = np.nan
    desk.day(3)  # a Friday
    for days, has_stopped in ((2.5, False), (4, True)):
        later(days)
        assert ("has taken no new row" in causes(cli, desk.me)) == has_stopped


def test_a_daemon_that_is_down_is_not_alive(market, cli):
    farm = market.seller("farm", serve=False)
    assert cli(farm, "health", "--alive")[0] == 1
    assert "the daemon does not answer" in causes(cli, farm)
    assert causes(cli, market.learner) == ""  # it has no deal that waits on the seller


@pytest.mark.slow
def test_the_timers_of_a_learner_with_no_daemon_fail(market, cli, monkeypatch):
    desk = Desk(market, "a")
    seller = desk.sellers["a"]
    desk.day(1)
    assert (causes(cli, desk.me), cli(desk.me, "settle")[0]) == ("", 0)
    first = next(deal for deal in seller.ledger() if deal.amount)
    seller.paid(first.deal, reference="part", amount=0.01)
    desk.me.settle()
    with monkeypatch.context() as next_month:
        next_month.setattr(clock, "now", lambda now=clock.now: now() + 40 * limits.MICROS_PER_DAY)
        assert re.search("model load has taken no new row.*past .*due date", causes(cli, desk.me))
    market.stop(seller)
    desk.observe(2)
    assert [cli(desk.me, command)[0] for command in ("update", "settle")] == [3, 1]
    assert re.search("forecasts of model load lack a.*a has an open deal", causes(cli, desk.me))


@pytest.mark.slow
def test_a_full_disk_is_named_by_status_and_health(market):
    farm = market.seller("farm", serve=False)
    Peer(farm.home.path).close()
    farm.close()
    said = with_own_mounts(
        """
        mkdir disk; mount -t tmpfs -o size=8m none disk; cp -a farm disk; export PEER_HOME=disk/farm
        peer resume --yes; peer publish --yes > /dev/null
        cat /dev/zero > disk/filler 2> /dev/null || true
        peer status --json > status.json || echo "status $?"
        peer health 2> health.txt || echo "health $?"
        peer serve 2> serve.txt || echo "serve $?"
        """,
        market.folder,
    )
    assert "status 3\nhealth 1\nserve 1" in said
    for name in ("status.json", "health.txt", "serve.txt"):
        assert "its disk is full" in (market.folder / name).read_text()


@needs_prometheus
def test_each_rule_fires_past_its_threshold_and_not_before():
    cases = Path(__file__).with_name("alerts.yaml")
    run = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, check=False)
    assert run.returncode == 0, run.stderr.decode()
    assert all(name in cases.read_text() for name in re.findall(r"alert: (\w+)", RULES.read_text()))


def prometheus(market, target):
    """A real one that scrapes this daemon alone, and fires at once. Return what asks it."""
    folder, address = market.folder, f"127.0.0.1:{free_port()}"
    (folder / "rules.yaml").write_text(re.sub(r" +for: .*\n", "", RULES.read_text()))
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "peermarket", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(settings))
    options = ["--config.file=prometheus.yaml", f"--web.listen-address={address}"]
    process = subprocess.Popen(["prometheus", *options, "--storage.tsdb.path=tsdb"], cwd=folder)
    market.stack.callback(process.wait)
    market.stack.callback(process.kill)

    def firing():
        try:
            alerts = json.loads(fetch(address, "/api/v1/alerts"))["data"]["alerts"]
            scraped = json.loads(fetch(address, "/api/v1/query?query=up"))["data"]["result"]
        except OSError:
            scraped = []
        if not scraped:
            return {("Starting", None)}
        return {(each["labels"]["alertname"], each["labels"].get("feed")) for each in alerts}

    return firing


@pytest.mark.slow
@needs_prometheus
def test_a_real_prometheus_fires_every_alert(market, later, monkeypatch):
    disk = SimpleNamespace(total=2**40, free=2**39)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    metrics = f"127.0.0.1:{free_port()}"
    desk = Desk(market, "a", address=f"127.0.0.1:{free_port()}", metrics=metrics)
    peer = desk.me
    peer.publish(data=desk.file, name="load", columns=["y"], epsilon=4.1)
    desk.day(1)
    peer.publish(name="load")
    peer.join(peer.roster(peer.card(), days=3_650))
    market.start(peer)
    firing = prometheus(market, metrics)
    until(lambda: not firing())
    cover = re.search(r'cover_seconds{model="load",seller="a"} (.*)', fetch(metrics, "/metrics"))
    assert 0 < float(cover[1]) < 31 * 86_400

    market.stop(desk.sellers["a"])
    desk.observe(2)
    assert peer.update().gaps
    disk.free = 2**19
    later(3_640)
    names = set(re.findall(r"alert: (\w+)", RULES.read_text())) - {"PeerDown", "PeerFeedStopped"}
    feeds = {("PeerFeedStopped", "load"), ("PeerFeedStopped", "model load")}
    until(lambda: firing() == {(name, None) for name in names} | feeds)
    peer.backup(market.folder / "desk.tar")
    until(lambda: ("PeerBackupStale", None) not in firing())
    market.stop(peer)
    until(lambda: firing() == {("PeerDown", None)})
