import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import server_load
from recjax.cli.main import run
from tests.server.servers import command, read, wait_until
from tests.serving.samples import assert_close
from tests.serving.shop import make_rows


@pytest.mark.slow
def test_it_serves_as_vertex_ai_asks_and_drains_on_sigterm(shop, shop_export, tmp_path):
    rows, route = make_rows(2), "/v1/endpoints/1/deployedModels/2"
    env = os.environ | {
        "AIP_STORAGE_URI": str(shop_export),
        "AIP_HTTP_PORT": "0",
        "AIP_HEALTH_ROUTE": route,
        "AIP_PREDICT_ROUTE": f"{route}:predict",
        "RECJAX_SERVE_TOKEN": "sesame",
    }
    body, token = json.dumps({"instances": rows}).encode(), {"authorization": "Bearer sesame"}
    with command(tmp_path / "log", "--max_batch_size=1", env=env) as (process, client):
        assert (client.ask(route).status, client.predict(rows).status) == (200, 401)

        def has_stopped_listening():
            try:
                client.ask("/health")
            except OSError:
                return True

        with client.connect() as connection:
            headers = token | {"content-length": str(len(body))}
            connection.request("POST", f"{route}:predict", headers=headers)
            wait_until(lambda: "queue_requests 1" in client.ask("/metrics", None, token).content)
            process.send_signal(signal.SIGTERM)
            wait_until(has_stopped_listening)
            connection.send(body)
            answer = read(connection)
        assert_close(np.float32(answer.content["predictions"]), shop.scores(rows))
        assert process.wait() == 0
    assert "sesame" not in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_no_score_is_wrong_through_publishes_a_rollback_and_a_redis_restart(tmp_path):
    outcome = server_load.run(tmp_path, num_publishes=2, num_clients=3, max_batch_size=2)
    assert not outcome.faults
    assert outcome.answered.keys() == {"0", "1", "2"} and outcome.failed_in_outage


@pytest.mark.slow
def test_a_predictor_loads_nothing_of_training(shop_export):
    program = "import sys, recjax; recjax.Predictor(sys.argv[1]).predict(eval(sys.argv[2]))\n"
    arguments = [program + "print(*sys.modules)", shop_export, repr(make_rows(1))]
    modules = subprocess.check_output([sys.executable, "-c", *arguments], text=True).split()
    assert not {"flax", "optax", "orbax", "scipy.sparse", "recjax.data.preprocessing"} & set(
        modules
    )


def test_a_mistake_gives_one_message(shop_export, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["serve", f"--model={shop_export}", f"--port={taken.getsockname()[1]}"]
        monkeypatch.setattr("recjax.cli.flags.start_devices", lambda _: None)
        assert run(flags) == 2 and "Cannot listen on port" in capsys.readouterr().err
        monkeypatch.setenv("RECJAX_SERVE_TOKEN", "")
        assert run(flags) == 2 and "RECJAX_SERVE_TOKEN is empty" in capsys.readouterr().err
