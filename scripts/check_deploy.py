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


def check_dockerfile(folder: Path) -> None:
    run([BIN / "hadolint", "--failure-threshold", "warning", DEPLOY / "Dockerfile"])
    text = (DEPLOY / "Dockerfile").read_text()
    probe, entrypoint, arguments = map(json.loads, re.findall(r"(?:CMD|ENTRYPOINT) (\[.*\])", text))
    variables = environment(folder)
    run(["peer", "init", "--name", "farm", "--address", loopback_address()], variables)
    with daemon(entrypoint + arguments, probe, variables):
        pass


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


def check_systemd(folder: Path) -> None:
    text = (DEPLOY / "peermarket.service").read_text().replace("/opt/peermarket/bin", str(BIN))
    unit = folder / "peermarket.service"
    unit.write_text(text)
    # It only warns of an unknown key, so any output is a failure.
    verify = ["systemd-analyze", "verify", str(unit)]
    if complaints := subprocess.check_output(verify, stderr=subprocess.STDOUT, text=True):
        sys.exit(complaints)
    variables = environment(folder / "home")
    run(["peer", "init", "--name", "farm", "--address", loopback_address()], variables)
    with daemon(shlex.split(re.findall("ExecStart=(.*)", text)[0]), ["peer", "health"], variables):
        pass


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
        pass


if __name__ == "__main__":
    for check in (check_dockerfile, check_compose, check_systemd, check_kubernetes):
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(scratch))
        print(f"{check.__name__.removeprefix('check_')}: valid, and its commands run")
