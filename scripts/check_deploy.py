"""Validate deploy/ with each file's own tool, then run the files' commands outside a container.

It needs docker-compose (version 2), systemd-analyze, and the `dev` extra.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

DEPLOY = Path(__file__).parents[1] / "deploy"
BIN = Path(sys.executable).parent
Environment = dict[str, str]


def loopback_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def environment(home: Path, **variables: str) -> Environment:
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PEER_HOME": str(home), **variables}


def run(command: Sequence[str | Path], variables: Environment | None = None) -> str:
    return subprocess.check_output(command, env=variables, text=True)


@contextmanager
def daemon(command: Sequence[str], probe: Sequence[str], variables: Environment) -> Iterator[None]:
    """Run a daemon until its probe passes and the block ends. SIGTERM must then end it cleanly."""
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while subprocess.run(probe, env=variables, capture_output=True, check=False).returncode:
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command} never passed {probe}")
                time.sleep(0.5)
            yield
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(f"{command} ended with status {process.returncode}")


def check_dockerfile(_folder: Path) -> None:
    run([BIN / "hadolint", "--failure-threshold", "warning", DEPLOY / "Dockerfile"])


def check_compose(folder: Path) -> None:
    resolved = run(["docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"])
    services = json.loads(resolved)["services"]

    def launch(name: str, home: str) -> tuple[list[str], Environment]:
        service = services[name]
        local = {"SHARED": str(folder), "ADDRESS": loopback_address()}
        command = [word.replace("$$", "$") for word in service["entrypoint"] + service["command"]]
        return command, environment(folder / home, **service["environment"] | local)

    run(*launch("prepare", "learner"))
    with ExitStack() as sellers:
        for name in services["learner"]["depends_on"]:
            command, variables = launch(name, name)
            probe = services[name]["healthcheck"]["test"][1:]
            sellers.enter_context(daemon(command, probe, variables))
        if "Bought from" not in run(*launch("learner", "learner")):
            sys.exit("the Compose market bought nothing")


def run_jobs(commands: Sequence[Sequence[str]], folder: Path) -> None:
    """Each must pass in a home that both sells and has a model. Its files go to `folder`."""
    seller, both = environment(folder / "a2"), environment(folder / "a3")
    run(["peer", "demo", "columns", "--files", folder], seller)
    own = folder / "a1.csv"
    # An update needs a time to forecast, so the last row loses its target.
    own.write_text(re.sub(r",[^,\n]*(,.*\n)\Z", r",\1", own.read_text()))
    for name, variables in (("2", seller), ("3", both)):
        run(["peer", "init", "--name", f"a{name}", "--address", loopback_address()], variables)
        run(["peer", "card", "-o", folder / f"a{name}.card"], variables)
        listing = [folder / f"a{name}.csv", "--columns", f"x{name}", "--epsilon", "4.1", "--yes"]
        run(["peer", "publish", *listing], variables)
    run(["peer", "trust", folder / "a3.card"], seller)
    run(["peer", "trust", folder / "a2.card"], both)
    serve, probe = ["peer", "serve"], ["peer", "health"]
    with daemon(serve, probe, seller), daemon(serve, probe, both):
        task = ["--target", "y", "--features", "x1", "--value", "5000", "--budget", "2000"]
        run(["peer", "buy", own, *task], both)
        for command in commands:
            run([re.sub("^/(var|srv)/.*/", f"{folder}/", word) for word in command], both)


def check_systemd(folder: Path) -> None:
    units = {}
    for path in (DEPLOY / "peermarket.service", *(DEPLOY / "timers").iterdir()):
        units[path.name] = path.read_text().replace("/opt/peermarket/bin", str(BIN))
        (folder / path.name).write_text(units[path.name])
    # It only warns of an unknown key, so any output is a failure.
    verify = ["systemd-analyze", "verify", *(str(folder / name) for name in units)]
    if complaints := subprocess.check_output(verify, stderr=subprocess.STDOUT, text=True):
        sys.exit(complaints)
    starts = {name: "".join(re.findall("ExecStart=(.*)", text)) for name, text in units.items()}
    variables = environment(folder / "home")
    run(["peer", "init", "--name", "farm", "--address", loopback_address()], variables)
    with daemon(shlex.split(starts["peermarket.service"]), ["peer", "health"], variables):
        pass
    given = dict(re.findall('Environment="(.*?)=(.*)"', units["peermarket@.service"]))
    jobs = re.findall(r"@(\w+)\.timer", " ".join(units))
    lines = [starts["peermarket@.service"].replace("%i", job) for job in jobs]
    lines = [re.sub(r"\$(\w+)", lambda name: given.get(name[1], ""), line) for line in lines]
    run_jobs(list(map(shlex.split, lines)), folder)


def check_cronjobs(folder: Path) -> None:
    claim, *jobs = yaml.safe_load((DEPLOY / "cronjobs.yaml").read_text())["items"]
    (folder / "items.yaml").write_text(yaml.safe_dump_all([claim, *jobs]))
    run([BIN / "kubernetes-validate", "--strict", folder / "items.yaml"])
    pods = [job["spec"]["jobTemplate"]["spec"]["template"]["spec"] for job in jobs]
    run_jobs([pod["containers"][0]["command"] for pod in pods], folder)


def check_kubernetes(folder: Path) -> None:
    manifest = DEPLOY / "kubernetes.yaml"
    run([BIN / "kubernetes-validate", "--strict", manifest])
    documents: list[dict[str, Any]] = list(yaml.safe_load_all(manifest.read_text()))
    pod = documents[-1]["spec"]["template"]["spec"]
    (init,), (main,) = pod["initContainers"], pod["containers"]
    given = {item["name"]: item["value"] for item in init["env"]}
    variables = environment(folder, **given | {"LISTEN": loopback_address()})
    for _start in range(2):
        run(init["command"], variables)
    with daemon(main["command"], main["readinessProbe"]["exec"]["command"], variables):
        run(main["livenessProbe"]["exec"]["command"], variables)


if __name__ == "__main__":
    for check in (check_dockerfile, check_compose, check_systemd, check_kubernetes, check_cronjobs):
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(scratch))
        print(f"{check.__name__.removeprefix('check_')}: valid")
