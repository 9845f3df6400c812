"""Build deploy/Dockerfile, and make a purchase in the image as its own user.

It needs root, buildah and debootstrap, but no container engine or registry: the base is made from
this machine's apt mirror, and pip in it gets this machine's index, proxy and certificates.
"""

import ast
import json
import platform
import shlex
import shutil
import ssl
import sys
import tempfile
from pathlib import Path

from check_deploy import DEPLOY, loopback_address, run

PIP_KEYS = ("index-url", "proxy", "trusted-host", "default-timeout")
STORY = """
test "$(id -u)" = 10001
test ! -w /opt/peermarket
cd /shared
peer demo columns --files .
peer init --name a2 --address {address}
peer init --name learner --home learner
peer card -o a2.card
peer card -o learner.card --home learner
peer trust learner.card
peer trust a2.card --home learner
peer publish a2.csv --columns x2 --epsilon 4.1 --yes
{daemon} &
daemon=$!
trap 'kill $daemon' EXIT
for _ in $(seq 120); do {probe} 2>/dev/null && break; sleep 1; done
{probe}
peer buy a1.csv --target y --features x1 --value 5000 --budget 2000 --home learner
peer predict -o forecasts.csv --home learner
peer report -o report.html --home learner
peer backup a2.tar
trap - EXIT
kill $daemon
wait $daemon
"""


def bootstrap(root: Path) -> None:
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirror = run([*targets, f"Codename: {suite}"]).split()[0]
    run(["debootstrap", "--variant=minbase", "--include=python3-venv", suite, root, mirror])
    shutil.rmtree(root / "var/cache/apt/archives")


def pass_on_pip_settings(root: Path) -> None:
    given = {}
    for line in run([sys.executable, "-m", "pip", "config", "list"]).splitlines()[::-1]:
        key, _, value = line.partition("=")
        given[key.rpartition(".")[2]] = ast.literal_eval(value)  # the environment's come last
    settings = {key: given[key] for key in PIP_KEYS if key in given}
    if bundle := given.get("cert") or ssl.get_default_verify_paths().cafile:
        settings["cert"] = "/etc/pip-certificates.pem"
        shutil.copyfile(bundle, root / "etc/pip-certificates.pem")
    lines = ["[global]", *(f"{key} = {value}" for key, value in settings.items())]
    (root / "etc/pip.conf").write_text("\n".join(lines))


def builder(folder: Path) -> list[str | Path]:
    places = ("--root", folder / "images", "--runroot", folder / "run")
    return ["buildah", *places, "--storage-driver", "vfs"]


def build(folder: Path, root: Path) -> None:
    buildah = builder(folder)
    base = run([*buildah, "from", "scratch"]).strip()
    run([*buildah, "add", "--quiet", base, root, "/"])
    run([*buildah, "config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", base])
    run([*buildah, "commit", "--quiet", "--rm", base, "localhost/base"])
    options = "--isolation chroot --format docker --pull-never --build-arg BASE=localhost/base"
    file, tag = ("-f", DEPLOY / "Dockerfile"), ("-t", "localhost/peermarket")
    run([*buildah, "build", *options.split(), *file, *tag, DEPLOY.parent])


def purchase(folder: Path) -> None:
    buildah = builder(folder)
    container = run([*buildah, "from", "--pull-never", "localhost/peermarket"]).strip()
    config = json.loads(run([*buildah, "inspect", container]))["Docker"]["config"]
    story = STORY.format(
        address=loopback_address(),
        daemon=shlex.join(config["Entrypoint"] + config["Cmd"]),
        probe=shlex.join(config["Healthcheck"]["Test"][1:]),
    )
    told = run([*buildah, "run", "--isolation", "chroot", container, "--", "sh", "-ec", story])
    if "Bought from" not in told:
        sys.exit(f"the image's learner bought nothing:\n{told}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bootstrap(folder / "base")
        pass_on_pip_settings(folder / "base")
        build(folder, folder / "base")
        purchase(folder)
    print("image: built, and a purchase ran in it as user 10001")
