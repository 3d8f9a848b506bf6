"""Checks every answer of `recjax serve` through publishes, a rollback and a Redis restart.

    python -m benchmarks.server_load [--publishes=20] [--clients=8]

Run it from the repository's root. The server and a redis-server are started on loopback. The models
are small and have random weights, so that each version's scores differ and NumPy can tell them.
Every fourth is a full export, and the others are deltas.
A client pauses between requests, and stops after a fixed number of them.
"""

import argparse
import collections
import dataclasses
import pathlib
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import recjax
from tests.server.servers import command, wait_until
from tests.serving.redis_server import RedisServer
from tests.serving.shop import fit, make_rows, make_shop, split

MOST_REQUESTS, PAUSE_S = 20_000, 0.02
OUTAGE_ERRORS = ("StoreUnavailableError", "LostRowsError")


@dataclasses.dataclass
class Outcome:
    answered: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    failed_in_outage: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    faults: list = dataclasses.field(default_factory=list)
    resident_mib: list = dataclasses.field(default_factory=list)


def make_bodies():
    """Returns requests of single rows, of several, and of candidates with a context."""
    bodies = [{"instances": make_rows(1 + seed % 2 * 4, seed)} for seed in range(40)]
    pairs = (split(make_rows(40, seed)) for seed in range(10))
    return bodies + [{"instances": rows, "context": context} for rows, context in pairs]


def run(folder, num_publishes, num_clients, max_batch_size):
    transform, bodies, expected = fit(folder / "fit"), make_bodies(), {}
    staged = folder / "staged"
    for seed in range(num_publishes + 1):
        shop, since = make_shop(transform, seed), staged / str(seed - 1) if seed % 4 else None
        shop.export(staged / str(seed), since=since)
        expected[str(seed)] = [
            shop.scores([body.get("context", {}) | row for row in body["instances"]])
            for body in bodies
        ]
    (versions := folder / "versions").mkdir()
    outcome, done, lock, outage = Outcome(), threading.Event(), threading.Lock(), [np.inf, np.inf]

    def ask_and_check(client, seed):
        for i in np.random.default_rng(seed).integers(len(bodies), size=MOST_REQUESTS):
            if done.wait(PAUSE_S):
                return
            sent = time.monotonic()
            status, content, version = client.ask("/predict", bodies[i])
            in_outage = outage[0] <= time.monotonic() and sent <= outage[1]
            error = content.get("error", "").partition(":")[0]
            with lock:
                if (
                    status == 200
                    and abs(content["predictions"] - expected[version][i]).max() < 1e-5
                ):
                    outcome.answered[version] += 1
                elif status == 503 and in_outage and error in OUTAGE_ERRORS:
                    outcome.failed_in_outage[error] += 1
                else:
                    outcome.faults.append((status, version, content))

    def wait_for_answers(name):
        before = outcome.answered[name]
        wait_until(lambda: outcome.answered[name] >= before + 5 * num_clients or outcome.faults)

    def publish(name):
        recjax.fill_store(staged / name, redis.url)
        shutil.copytree(staged / name, versions / "_copying").rename(versions / name)

    with RedisServer() as redis:
        publish("0")
        flags = [f"--model={versions}", f"--store={redis.url}", "--port=0", "--poll_s=0.05"]
        with (
            command(folder / "log", *flags, f"--max_batch_size={max_batch_size}") as (
                server,
                client,
            ),
            ThreadPoolExecutor(num_clients) as threads,
        ):
            clients = [threads.submit(ask_and_check, client, seed) for seed in range(num_clients)]
            try:
                wait_for_answers("0")
                for name in map(str, range(1, num_publishes + 1)):
                    publish(name)
                    wait_for_answers(name)
                    outcome.resident_mib.append(psutil.Process(server.pid).memory_info().rss >> 20)
                shutil.rmtree(versions / name)
                client.wait_for(name := str(num_publishes - 1))
                outage[0] = time.monotonic()
                redis.kill()
                wait_until(lambda: outcome.failed_in_outage[OUTAGE_ERRORS[0]] or outcome.faults)
                redis.start()
                wait_until(lambda: outcome.failed_in_outage[OUTAGE_ERRORS[1]] or outcome.faults)
                recjax.fill_store(versions / name, redis.url)
                outage[1] = time.monotonic()
                wait_for_answers(name)
            finally:
                done.set()
            for each in clients:
                each.result()
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publishes", type=int, default=20)
    parser.add_argument("--clients", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(pathlib.Path(folder), arguments.publishes, arguments.clients, 16)
    print(f"{outcome.answered.total():,} right answers from {len(outcome.answered)} versions")
    print(f"During the outage: {dict(outcome.failed_in_outage)}")
    print(f"Wrong scores and other failures: {len(outcome.faults)}", *outcome.faults[:3])
    print("Resident MiB after each publish:", *outcome.resident_mib)
    raise SystemExit(bool(outcome.faults))


if __name__ == "__main__":
    main()
