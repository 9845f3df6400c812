"""The same round in Flower's start_server mode: flower.py {server PORT CLIENTS,client PORT}"""

import os
import statistics
import sys
import time

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_LOG_LEVEL="ERROR")

import numpy as np

from scripts.benchmarks.actors import orders
from scripts.benchmarks.actors.orders import DIMENSION, DIRECTIONS, HOST

RNG = np.random.default_rng(0)


def server(port, clients):
    from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

    matrix = RNG.uniform(-0.07, 0.07, (DIRECTIONS, DIMENSION)).astype(np.float32)

    def batches():
        """Be sent each round's seconds. Between batches, hold the server until the next order."""
        for (count,) in orders.orders():
            seconds = []
            for _ in range(count):
                seconds.append((yield))
            orders.answer(statistics.median(seconds))
        os._exit(0)

    class Measuring(FedAvg):
        """Nothing is averaged or evaluated, and the server's work between rounds is not timed."""

        def configure_fit(self, server_round, parameters, client_manager):
            everyone = client_manager.sample(clients, clients)
            self.started = time.perf_counter()
            question = FitIns(ndarrays_to_parameters([matrix]), {})
            return [(client, question) for client in everyone]

        def aggregate_fit(self, server_round, results, failures):
            answers = [parameters_to_ndarrays(result.parameters) for _, result in results]
            assert len(answers) == clients, failures
            timer.send(time.perf_counter() - self.started)
            return None, {}

    timer = batches()
    next(timer)
    start_server(
        server_address=f"{HOST}:{port}",
        config=ServerConfig(num_rounds=10**9),
        strategy=Measuring(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters([])),
    )


def client(port):
    from flwr.client import NumPyClient, start_client

    second = RNG.random((DIMENSION, DIMENSION), np.float32)

    class Projecting(NumPyClient):
        def fit(self, parameters, config):
            (directions,) = parameters
            return [directions @ second @ directions.T], 1, {}

    orders.wait_for(port)
    start_client(server_address=f"{HOST}:{port}", client=Projecting().to_client(), insecure=True)


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*map(int, sys.argv[2:]))
