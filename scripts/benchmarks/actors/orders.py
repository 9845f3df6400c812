"""How a benchmark's own processes take orders. Flower's environment imports this too."""

import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

HOST = "127.0.0.1"
DIRECTIONS, DIMENSION = 64, 512


def wait_for(port: int) -> None:
    """Return once the port listens, so that no library's back-off is part of a time."""
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                return
        time.sleep(0.01)


def orders() -> Iterator[list[int]]:
    """Each line of standard input is some numbers, and is answered by one."""
    return ([int(word) for word in line.split()] for line in sys.stdin)


def answer(figure: float) -> None:
    print(figure, flush=True)


def calls_a_second(call: Callable[[], object], count: int, threads: int) -> float:
    def repeat(times: int) -> None:
        for _ in range(times):
            call()

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(repeat, [count // threads] * threads))
        return count / (time.perf_counter() - start)
