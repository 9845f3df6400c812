"""Real processes on hard networks: twenty on one roster, `ssh -R`, and a slow link that is cut.

Usage: python scripts/check_network.py [roster] [tunnel] [slow]

It starts itself again in network, mount and process namespaces of its own. So nothing that it does
reaches another host, and every process and device that it makes ends with it.
"""

import fcntl
import getpass
import os
import queue
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from peer import LearnerSettings, Peer, PeerError
from peer.data.export import write_table
from peer.v1 import market_pb2 as pb

APART = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
LONGEST_SECONDS = 900
HOURS, TICKS, PERIOD = 8_000, 200, 50
TIMES = np.datetime64("2024-01-01T00") + np.arange(HOURS + TICKS)
X, NOISE = np.random.default_rng(0).standard_normal((2, HOURS + TICKS)).round(4)
Y = (np.roll(X, 1) + 0.3 * NOISE).round(4)
DIMENSION = 768  # so that a delivery has a chunk of the largest size
SSHD = "/usr/sbin/sshd"


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


def require(fact: object, otherwise: object) -> None:
    if not fact:
        raise SystemExit(f"FAILED: {otherwise}")


def until(condition, what: str) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.2)


class Market:
    """A learner in this process, and a seller's daemon on the host `seller`."""

    def __init__(self, stack: ExitStack, address: str, listen: str) -> None:
        self.stack = stack
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_table({"time": TIMES[:HOURS], "x": X[:HOURS]}, folder / "farm.csv")
        write_table({"time": TIMES[:HOURS], "y": Y[:HOURS]}, folder / "own.csv")
        self.seller = stack.enter_context(
            Peer.init(folder / "farm", name="farm", address=address, listen=listen)
        )
        terms = {"name": "x", "columns": ["x"], "epsilon": 4.1, "cost": 0.01, "live": True}
        self.seller.publish(data=folder / "farm.csv", **terms)
        task = {"data": str(folder / "own.csv"), "target": "y", "own_lags": [1], "lags": [1]}
        task |= {"model": "linear", "epsilon": 4.1, "value": 10_000, "budget": 900}
        live = {"period": PERIOD, "value": 1_000, "budget": 100, "deadline": 30}
        self.learner = stack.enter_context(
            Peer.init(folder / "lab", name="lab", listen="127.0.0.1:7400", learner=task, live=live)
        )
        self.seller.trust(self.learner.card())
        self.learner.trust(self.seller.card())

    def on(self, host: str, *command: object, **options) -> subprocess.Popen:
        words = ["ip", "netns", "exec", host, *map(str, command)]
        process = self.stack.enter_context(subprocess.Popen(words, text=True, **options))
        self.stack.callback(process.kill)
        return process

    def serve(self) -> subprocess.Popen:
        command = sys.executable, "-m", "peer", "serve", "--home", self.home
        daemon = self.on("seller", *command, stderr=subprocess.DEVNULL)
        until(lambda: not self.fault(), "the seller")
        return daemon

    @property
    def home(self) -> Path:
        return self.seller.home.path

    def fault(self) -> str:
        return self.learner.browse().unreachable.get("farm", "")

    def trade(self) -> None:
        started = time.monotonic()
        result = self.learner.buy()
        require(result.spent > 0 and result.loss.gain > 0.5, result.sellers[0].note)
        print(f"  a purchase of {HOURS:,} rows: {time.monotonic() - started:.0f} s")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        feeder = self.on("seller", sys.executable, __file__, "--feed", self.home, **pipes)
        started, used = time.monotonic(), 0
        with self.learner.serve(), self.learner.daemon() as daemon:
            for row in range(HOURS, HOURS + TICKS):
                print(row, file=feeder.stdin, flush=True)
                feeder.stdout.readline()
                tick = daemon.observe(TIMES[row : row + 1], [Y[row]]).latest
                used += "farm" in tick.forecasts[0].sellers
        print(f"  {TICKS} live ticks, {used} with the seller: {time.monotonic() - started:.0f} s")
        require(used >= 0.95 * TICKS, "the seller's rows did not come in time")
        require(not self.learner.settle(give_up=True), "a deal stayed open")

    def compare(self) -> None:
        own, theirs = (
            {d.deal: (d.state, d.amount, d.ticks) for d in side.ledger() if d.state != "lapsed"}
            for side in (self.learner, self.seller)
        )
        require(
            own == theirs and {state for state, *_ in own.values()} == {"settled"}, (own, theirs)
        )
        mended = [side.home.ledger.count("recovered") for side in (self.learner, self.seller)]
        require(mended == [0, 0], "the ledgers agree only because they were reconciled")
        require(self.learner.verify_ledger() and self.seller.verify_ledger(), "a ledger is empty")
        print(f"  both ledgers hold the same {len(own)} settled deals")


def feed(home: str) -> None:
    with Peer(home) as seller, seller.daemon() as daemon:
        for row in map(int, sys.stdin):
            print(daemon.append("x", TIMES[row : row + 1], [X[row]]), flush=True)


def roster(stack: ExitStack) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def command(name: str, *words: object) -> list[str]:
        return [sys.executable, "-m", "peer", *map(str, words), "--home", str(folder / name)]

    def run(name: str, *words: object) -> None:
        subprocess.run(command(name, *words), cwd=folder, check=True, stdout=subprocess.DEVNULL)

    peers = {}
    for number in range(21):
        name, address = f"p{number}", f"127.0.0.1:{7500 + number}"
        peers[name] = stack.enter_context(Peer.init(folder / name, name=name, address=address))
        (folder / f"{name}.card").write_text(peers[name].card().to_json())
        daemon = subprocess.Popen(command(name, "serve"), stderr=subprocess.DEVNULL)
        stack.callback(daemon.wait)
        stack.callback(daemon.kill)
    *founders, newcomer = peers
    run("signer", "init", "--name", "signer")
    run("signer", "roster", *(f"{name}.card" for name in founders), "-o", "roster")
    for name in founders:
        run(name, "join", "roster", "--yes")
    until(lambda: not peers["p1"].browse().unreachable, "the daemons")
    run("signer", "roster", f"{newcomer}.card", "--remove", "p0", "-o", "roster")
    run(newcomer, "join", "roster", "--yes")
    run("p1", "renew")
    leaver = peers.pop("p0")
    for name, peer in peers.items():
        until(lambda peer=peer: not peer.browse().unreachable, f"{name} to reach everyone")
        require({card.name for card in peer.trusted()} == peers.keys() - {name}, name)
    require(not leaver.trusted(), "the removed member still trusts the others")
    print("  20 daemons follow an addition, a removal and a renewal, and each reaches all others")


def add_host(stack: ExitStack, name: str) -> None:
    ip(f"netns add {name}")
    stack.callback(ip, f"netns delete {name}")
    ip(f"-n {name} link set lo up")


def tunnel(stack: ExitStack) -> None:
    """The seller listens on its loopback alone, and the learner can reach only the gateway."""
    for host in ("gateway", "seller"):
        add_host(stack, host)
    ip("-n gateway link add name front type veth peer name eth0 netns 1")
    ip("-n gateway link add name back type veth peer name eth0 netns seller")
    for host, device, address in (
        ("", "eth0", "192.0.2.2"),
        ("-n gateway", "front", "192.0.2.1"),
        ("-n gateway", "back", "198.51.100.1"),
        ("-n seller", "eth0", "198.51.100.2"),
    ):
        ip(f"{host} address add {address}/30 dev {device}")
        ip(f"{host} link set {device} up")
    market = Market(stack, "192.0.2.1:7401", "127.0.0.1:7401")
    keys = market.folder
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", keys / name], check=True)
    (keys / "known").write_text(f"198.51.100.1 {(keys / 'host.pub').read_text()}")
    allowed = 'restrict,port-forwarding,permitlisten="0.0.0.0:7401"'
    (keys / "allowed").write_text(f"{allowed} {(keys / 'user.pub').read_text()}")
    (keys / "sshd_config").write_text(
        f"ListenAddress 198.51.100.1\nHostKey {keys}/host\nAuthorizedKeysFile {keys}/allowed\n"
        "GatewayPorts clientspecified\nAllowTcpForwarding remote\nClientAliveInterval 15\n"
        "PasswordAuthentication no\nStrictModes no\nPidFile none\nLogLevel ERROR\n"
    )
    Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    market.on("gateway", SSHD, "-De", "-f", keys / "sshd_config")
    options = "ExitOnForwardFailure=yes ServerAliveInterval=15 BatchMode=yes ConnectionAttempts=30"
    options += f" IdentitiesOnly=yes IdentityAgent=none UserKnownHostsFile={keys}/known"
    ssh = ["ssh", "-qF", "none", "-i", keys / "user", *(f"-o{each}" for each in options.split())]
    ssh += ["-N", "-R", "0.0.0.0:7401:127.0.0.1:7401", f"{getpass.getuser()}@198.51.100.1"]
    market.on("seller", *ssh)
    daemon = market.serve()
    market.trade()
    market.compare()

    market.seller.untrust("lab")
    require("does not trust you" in market.fault(), market.fault())
    market.seller.trust(market.learner.card())
    daemon.terminate()
    daemon.wait()
    require("no peer answered behind it" in market.fault(), market.fault())
    print("  a seller that has stopped is told from one that does not trust the learner")


class SlowLink:
    """Carries IP packets between two TUN devices, as a modem with a deep buffer would."""

    BYTES_PER_SECOND, ONE_WAY_SECONDS, BUFFER_SECONDS = 50_000, 0.075, 5
    _TUNSETIFF, _TUN_WITH_NO_HEADER = 0x400454CA, 0x1001

    def __init__(self, near: str, far: str) -> None:
        self.carried, self.cut_until = 0, 0.0
        ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
        for end, name in zip(ends, (near, far), strict=True):
            request = struct.pack("16sH", name.encode(), self._TUN_WITH_NO_HEADER)
            fcntl.ioctl(end, self._TUNSETIFF, request)
        for source, sink in (ends, ends[::-1]):
            line = queue.SimpleQueue()
            threading.Thread(target=self._take, args=(source, line), daemon=True).start()
            threading.Thread(target=self._give, args=(line, sink), daemon=True).start()

    def _take(self, source: int, line: queue.SimpleQueue) -> None:
        free_at = 0.0
        while True:
            try:
                packet, now = os.read(source, 2**16), time.monotonic()
            except OSError:  # its host has gone
                return
            if free_at < now + self.BUFFER_SECONDS:
                free_at = max(free_at, now) + len(packet) / self.BYTES_PER_SECOND
                line.put((free_at + self.ONE_WAY_SECONDS, packet))

    def _give(self, line: queue.SimpleQueue, sink: int) -> None:
        while True:
            due, packet = line.get()
            time.sleep(max(due - time.monotonic(), 0))
            if time.monotonic() >= self.cut_until:
                try:
                    self.carried += os.write(sink, packet)
                except OSError:  # the device is down
                    continue


def slow(stack: ExitStack) -> None:
    add_host(stack, "seller")
    link = SlowLink("near", "far")
    ip("link set far netns seller")
    ip("address add 203.0.113.2 peer 203.0.113.1 dev near")
    ip("-n seller address add 203.0.113.1 peer 203.0.113.2 dev far")
    ip("link set near up")
    ip("-n seller link set far up")
    market = Market(stack, "203.0.113.1:7401", "0.0.0.0:7401")
    daemon = market.serve()
    market.trade()

    rng = np.random.default_rng(1)
    centres = rng.standard_normal((4, DIMENSION))
    for name, rows in (("sold", 5_000), ("own", 100)):
        labels = rng.integers(4, size=rows)
        vectors = centres[labels] + 8 * rng.standard_normal((rows, DIMENSION))
        np.savez(market.folder / f"{name}.npz", X=vectors.astype(np.float32), y=labels)
    market.seller.publish(data=market.folder / "sold.npz", epsilon=8, cost=0.01)
    task = {"data": market.folder / "own.npz", "value": 10_000, "budget": 900, "must_buy": ["farm"]}
    ledger, cuts = market.seller.home.ledger, []
    before = ledger.latest("delivered")

    def cut() -> None:
        until(lambda: ledger.latest("delivered") > before, "the delivery")
        begun = link.carried
        until(lambda: link.carried > begun + 400_000, "a part of the delivery")
        link.cut_until = time.monotonic() + 15  # long enough for the seller to drop the connection
        cuts.append(link.carried)

    threading.Thread(target=cut, daemon=True).start()
    started, carried = time.monotonic(), link.carried
    result = market.learner.buy(LearnerSettings(**task))
    require(cuts and result.sellers[0].bought and result.spent > 0, result.sellers[0].note)
    megabytes, seconds = (link.carried - carried) / 1e6, time.monotonic() - started
    print(f"  a purchase of {megabytes:.1f} MB, with 15 s cut from a delivery: {seconds:.0f} s")
    market.compare()

    # A stopped process's kernel still answers, so only gRPC's ping can notice.
    with closing(market.learner.home.dial(market.seller.card(), 120)) as probe:
        probe.call("Describe", pb.CatalogRequest(), pb.Catalog)
        daemon.send_signal(signal.SIGSTOP)
        started = time.monotonic()
        with suppress(PeerError):
            probe.send("Describe", probe.sign(pb.CatalogRequest()), pb.Catalog)
        seconds = time.monotonic() - started
    require(20 < seconds < 45, f"a dead connection took {seconds:.0f} s to notice")
    print(f"  a dead connection is noticed in {seconds:.0f} s")


def main(names: list[str]) -> None:
    if os.getpid() != 1:
        can = shutil.which("unshare") and shutil.which("ip")
        if not can or subprocess.run([*APART, "true"], check=False).returncode:
            print("skipped: this user cannot make namespaces")
            return
        command = [*APART, sys.executable, "-u", __file__, *names]
        sys.exit(subprocess.run(command, timeout=LONGEST_SECONDS, check=False).returncode)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    ip("link set lo up")
    checks = {
        "roster": (roster, sys.executable),
        "tunnel": (tunnel, SSHD),
        "slow": (slow, "/dev/net/tun"),
    }
    for name in names or checks:
        check, needed = checks[name]
        print(name if Path(needed).exists() else f"{name}: skipped, as there is no {needed}")
        if Path(needed).exists():
            with ExitStack() as stack:
                check(stack)


if __name__ == "__main__":
    feed(sys.argv[2]) if sys.argv[1:2] == ["--feed"] else main(sys.argv[1:])
