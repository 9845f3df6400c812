"""Run a `peer` command, and say what it took."""

import json
import subprocess
import sys
from dataclasses import dataclass

from scripts.benchmarks.harness import PEER

# A child starts with its parent's peak memory, so a small process stands between.
_METER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True, check=True).stdout
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([seconds, used.ru_utime + used.ru_stime, peak, output]))
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of its largest process
    output: str


def usage(*arguments) -> Usage:
    metered = [sys.executable, "-c", _METER, PEER, *map(str, arguments)]
    return Usage(*json.loads(subprocess.run(metered, stdout=subprocess.PIPE, check=True).stdout))
