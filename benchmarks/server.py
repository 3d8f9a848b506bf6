"""Times `recjax serve` on loopback, with and without shared batches.

    python -m benchmarks.server EXPORT CRITEO_TSV [--seconds=5]

Run it from the repository's root. Each client keeps its connection, and sends its next request when
the last is answered. The clients are one other process on the same machine. The cache is warm.
"""

import argparse
import asyncio
import contextlib
import json
import pathlib
import re
import tempfile
import time

import numpy as np
import psutil
import uvloop

from benchmarks.serving import read_rows
from recjax.serving.folder import Export
from tests.server.servers import command

NUM_ROWS, NUM_CANDIDATES, MOST_REQUESTS = 4000, 500, 200_000


def message(content):
    body = json.dumps(content).encode()
    return b"POST /predict HTTP/1.1\r\nhost: local\r\ncontent-length: %d\r\n\r\n" % len(body) + body


async def load(address, messages, num_clients, seconds):
    """Returns the seconds that each request took, and that all took."""
    times, began = [], time.perf_counter()

    async def client():
        reader, writer = await asyncio.open_connection(*address.split(":"))
        while (sent := time.perf_counter()) < began + seconds and len(times) < MOST_REQUESTS:
            writer.write(messages[len(times) % len(messages)])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200"), body
            times.append(time.perf_counter() - sent)
        writer.close()

    await asyncio.gather(*(client() for _ in range(num_clients)))
    return times, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("raw_file")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    export = Export.open(arguments.export)
    table = read_rows(export, arguments.raw_file).slice(0, NUM_ROWS)
    rows, names = table.to_pylist(), table.column_names
    num_shared = (len(names) + len(export.contents.dense)) // 2
    contexts, own = (table.select(n).to_pylist() for n in (names[:num_shared], names[num_shared:]))
    singles = [message({"instances": [row]}) for row in rows]
    candidates = [
        message({"instances": own[i : i + NUM_CANDIDATES], "context": contexts[i]})
        for i in range(0, len(rows), NUM_CANDIDATES)
    ]
    cases = [
        ("one row", singles, 1, "on"),
        ("one row", singles, 32, "off"),
        ("one row", singles, 32, "on"),
        (f"1 x {NUM_CANDIDATES}", candidates, 1, "on"),
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        flags, servers = [f"--model={export.path}", "--port=0", "--cache_fraction=1"], {}
        for name, flag in {"on": "--batching", "off": "--nobatching"}.items():
            servers[name] = stack.enter_context(command(pathlib.Path(folder, name), *flags, flag))
            assert servers[name][1].predict(rows).status == 200
        print("request  clients  batching   p50 ms   p99 ms  requests/s  server's CPU ms/request")
        for name, messages, num_clients, batching in cases:
            process, client = servers[batching]
            cpu_times = psutil.Process(process.pid).cpu_times
            used = sum(cpu_times()[:2])
            times, total = uvloop.run(
                load(client.address, messages, num_clients, arguments.seconds)
            )
            cpu_ms = 1e3 * (sum(cpu_times()[:2]) - used) / len(times)
            p50, p99 = 1e3 * np.percentile(times, [50, 99])
            print(
                f"{name:<9}{num_clients:>7}{batching:>10}{p50:>9.2f}{p99:>9.2f}"
                f"{len(times) / total:>12,.0f}{cpu_ms:>12.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
