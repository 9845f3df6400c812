"""Put deliberate faults into the privacy and money code, and list those that the tests miss.

    python scripts/faults.py [NAME ...]

The faults are in fault_tables/. A fault's `old` text must stand exactly once under peer/, and `new`
replaces it. Its `tests` name test functions anywhere under tests/.

Each fault goes into a temporary copy of the tree, alone, and its tests run there. The exit status
is 1 if a fault survives, or no longer fits the code or the tests.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_TIMEOUT_SECONDS = 300


class TrialError(Exception):
    """A fault could not be tried, so it counts as neither caught nor survived."""


@cache
def _sources(pattern: str) -> dict[Path, str]:
    return {path.relative_to(ROOT): path.read_text("utf-8") for path in sorted(ROOT.glob(pattern))}


@dataclass(frozen=True)
class Fault:
    name: str
    old: str
    new: str
    tests: list[str]

    def applied(self) -> tuple[Path, str]:
        """The module that holds the old text, and its source with the fault in it."""
        sources = _sources("peer/**/*.py")
        places = [path for path, text in sources.items() for _ in range(text.count(self.old))]
        if len(places) != 1:
            raise TrialError(f"{self.name}: `old` is in peer/ {len(places)} times, not once")
        faulty = sources[places[0]].replace(self.old, self.new)
        try:
            compile(faulty, places[0], "exec")
        except SyntaxError as error:
            raise TrialError(f"{self.name}: `new` does not compile: {error}") from None
        return places[0], faulty

    def test_ids(self) -> list[str]:
        sources, ids = _sources("tests/**/test_*.py"), []
        for test in self.tests:
            found = [f"{path}::{test}" for path, text in sources.items() if f"def {test}(" in text]
            if not found:
                raise TrialError(f"{self.name}: no test is named {test}")
            ids += found
        return ids


def load() -> list[Fault]:
    files = sorted(Path(__file__).with_name("fault_tables").glob("*.toml"))
    tables = (tomllib.loads(file.read_text("utf-8")) for file in files)
    return [Fault(**entry) for table in tables for entry in table["fault"]]


def _pytest(tree: Path, ids: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--tb=short", *dict.fromkeys(ids)],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)},  # for the processes that tests start
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_TIMEOUT_SECONDS,
        check=False,
    )


def _write(module: Path, source: str) -> None:
    module.write_text(source, "utf-8")
    # Python would trust the old bytecode after an edit of the same size within the same second.
    Path(cache_from_source(str(module))).unlink(missing_ok=True)


def survives(fault: Fault, tree: Path) -> bool:
    path, faulty = fault.applied()
    sound = (tree / path).read_text("utf-8")
    _write(tree / path, faulty)
    try:
        run = _pytest(tree, fault.test_ids())
    finally:
        _write(tree / path, sound)
    # After a rename, stale text in `new` would fail any test, and prove nothing.
    if run.returncode not in (0, 1) or "NameError" in run.stdout or "AttributeError" in run.stdout:
        raise TrialError(f"{fault.name}: the faulty code does not run\n{run.stdout}")
    return run.returncode == 0


def survivors(faults: list[Fault], tree: Path) -> list[str]:
    for fault in faults:
        fault.applied()
    ids = [test for fault in faults for test in fault.test_ids()]
    for folder in ("peer", "protos", "tests"):
        skipped = shutil.ignore_patterns("__pycache__", "node_modules")
        shutil.copytree(ROOT / folder, tree / folder, symlinks=True, ignore=skipped)
    shutil.copy(ROOT / "pyproject.toml", tree)
    if (run := _pytest(tree, ids)).returncode:
        raise TrialError(f"the tests fail with no fault\n{run.stdout}")
    missed = []
    for fault in faults:
        if survived := survives(fault, tree):
            missed.append(fault.name)
        print(f"{'SURVIVED' if survived else 'caught':9}{fault.name}", flush=True)
    return missed


def main() -> int:
    faults = {fault.name: fault for fault in load()}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="the faults to try; default: all")
    names = parser.parse_args().names or list(faults)
    if unknown := [name for name in names if name not in faults]:
        parser.error(f"there is no fault named {unknown[0]}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            missed = survivors([faults[name] for name in names], Path(folder))
        except (TrialError, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
            return 1
    print(f"{len(names)} tried. Survivors: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
