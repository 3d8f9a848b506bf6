import json
import threading
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import numpy as np
import pytest
import schemathesis
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import recjax
from recjax.server import batching
from recjax.server.limits import MAX_DEPTH, Limits
from tests.server.servers import read, serving, wait_until
from tests.serving.samples import assert_close
from tests.serving.shop import make_rows, split

ROW = make_rows(1)[0]


@pytest.fixture(scope="module")
def predictor(shop_export):
    with recjax.Predictor(shop_export, max_batch_size=4) as predictor:
        yield predictor


@pytest.fixture(scope="module")
def client(shop_export, predictor):
    limits = Limits(max_body_bytes=2**16, max_rows=100)
    with serving(shop_export, lambda _: predictor, limits=limits) as client:
        yield client


def scores(answer):
    assert answer.status == 200, answer.content
    return np.array(answer.content["predictions"], np.float32)


def metrics(client):
    families = text_string_to_metric_families(client.ask("/metrics").content)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def test_predict_takes_rows_and_a_context(client, shop, shop_export):
    rows = make_rows(50)
    assert_close(scores(client.predict(rows)), shop.scores(rows))
    rows, context = split(rows)
    expected = shop.scores([context | row for row in rows])
    assert_close(scores(client.predict(rows, context=context)), expected)
    assert_close(scores(client.predict(rows, parameters={"context": context})), expected)
    assert client.predict([]) == (200, {"predictions": []}, shop_export.name)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"instances": [ROW, ROW | {"age": "old"}]}, 400, "row 2, column age: 'old'"),
        ({"instances": [{"age": 3}]}, 400, "there is no column 'price', which the model reads"),
        ({"instances": [{"age": 3, "prize": 1}]}, 400, "or rename one. Did you mean 'prize'?"),
        ({"instances": [ROW, 7]}, 400, "Row 2 must be an object"),
        ({"instances": "/etc/hostname"}, 400, "with an object a row"),
        ({"instances": [ROW], "contxt": {}}, 400, "Did you mean 'context'"),
        ({"instances": [ROW], "context": []}, 400, "'context' must be an object"),
        ({"instances": [ROW], "parameters": {"signature": "scor"}}, 400, "Did you mean 'score'"),
        ({"instances": [ROW | {"age": float("inf")}]}, 400, "column age"),
        ({"instances": [ROW | {"city": "\ud800"}]}, 400, "not JSON"),
        (b"\xff", 400, "not JSON"),
        ([ROW], 400, "must be a JSON object"),
        ({"instances": [ROW], "parameters": {"top_k": 3}}, 400, "needs a retrieval model"),
        ({"instances": [ROW] * 101}, 413, "the limit is 100"),
        (b"[" * (MAX_DEPTH + 2), 413, "nested more than"),
        (b"[" * MAX_DEPTH + b"]" * MAX_DEPTH, 400, "must be a JSON object"),
        (iter([b" " * 2**15] * 3), 413, "more than 65,536 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named(client, body, status, message):
    answer = client.ask("/predict", body)
    assert answer.status == status and message in answer.content["error"]


def test_several_outputs_give_an_object_a_row(shop, tmp_path):
    def outputs(model, inputs):
        return {"logit": model(inputs.dense, inputs.vectors)[:, 0], "city": inputs.vectors["city"]}

    signatures, rows = {"score": recjax.Signature(outputs)}, make_rows(2)
    recjax.export_model(
        tmp_path, shop.embed, shop.model, transform=shop.transform, signatures=signatures
    )
    with serving(tmp_path) as client:
        found = client.predict(rows).content["predictions"]
    logits, cities = (np.float32([row[name] for row in found]) for name in ("logit", "city"))
    assert_close(1 / (1 + np.exp(-logits)), shop.scores(rows))
    assert_close(cities, shop.tables["city"][shop.transform.encode(rows).ids["city"]])


def test_a_large_body_is_refused_before_it_is_sent(client):
    with client.connect() as connection:
        connection.request("POST", "/predict", headers={"content-length": str(2**40)})
        assert read(connection).status == 413


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(
    shop, shop_export, predictor, monkeypatch
):
    rows, go, score = make_rows(8, seed=3), threading.Event(), batching.score_together
    rest, context = split(rows[4:7])
    bodies = [
        {"instances": rows[:1]},
        {"instances": rows[1:3]},
        {"instances": [rows[3], rows[3] | {"price": -5}]},
        {"instances": rest, "context": context},
        {"instances": [rows[7] | {"seen": "item1|item2"}]},  # Beside lists, it is still split.
        {"instances": [rows[0] | {"user": "me"}]},
    ]
    monkeypatch.setattr(batching, "_THREADS", 1)
    monkeypatch.setattr(batching, "score_together", lambda jobs: go.wait() and score(jobs))
    with (
        serving(shop_export, lambda _: predictor, limits=Limits(max_queue=7)) as client,
        ThreadPoolExecutor(7) as threads,
    ):
        try:
            threads.submit(client.predict, rows[:1])
            wait_until(lambda: metrics(client)["recjax_batch_rows_count",] == 1)
            answers = [threads.submit(client.ask, "/predict", body) for body in bodies]
            wait_until(lambda: metrics(client)["recjax_queue_requests",] == 7)
            assert client.predict(rows[:1]).status == 429
        finally:
            go.set()
        answers = [answer.result() for answer in answers]
        counts = metrics(client)
    assert counts["recjax_batch_rows_count",] == 2
    for status, count in {"200": 5, "400": 2, "429": 1}.items():
        assert counts["recjax_request_seconds_count", "/predict", status] == count
    assert "row 2, column price" in answers[2].content["error"]
    assert "row 1, column user" in answers[5].content["error"]
    for i in (0, 1, 3, 4):
        whole = [bodies[i].get("context", {}) | row for row in bodies[i]["instances"]]
        assert_close(scores(answers[i]), shop.scores(whole))


def test_a_row_whose_score_fails_takes_no_other_with_it(predictor, shop, monkeypatch):
    version = predictor.version
    score_all = version.score_all

    def refuse_the_old(samples, signature):
        if samples[0].dense[:, 0].max() > 100:
            raise recjax.InputError("The score is NaN.")
        return score_all(samples, signature)

    monkeypatch.setattr(version, "score_all", refuse_the_old)
    signature, rows = version.export.contents.signature(None), [ROW, ROW | {"age": 10**6}, ROW]
    jobs = [batching.Job(version, signature, False, [row], None) for row in rows]
    first, failed, last = batching.score_together(jobs)
    assert isinstance(failed, recjax.InputError)
    assert_close(np.append(first["probability"], last["probability"]), shop.scores([ROW, ROW]))


def test_a_slow_body_gives_its_place_back(shop_export, predictor):
    limits = Limits(max_queue=1, body_timeout_s=0.05)
    with serving(shop_export, lambda _: predictor, limits=limits) as client:
        with client.connect() as connection:
            connection.request("POST", "/predict", headers={"content-length": "9"})
            assert read(connection).status == 408
        assert metrics(client)["recjax_queue_requests",] == 0


def test_health_waits_for_the_model_and_needs_no_token(shop_export, predictor):
    warm, token = threading.Event(), {"authorization": "Bearer sesame"}
    with serving(shop_export, lambda _: warm.wait() and predictor, wait=False, token="sesame") as c:
        try:
            assert [c.ask(path).status for path in ("/health", "/v2/health/live")] == [503, 200]
            assert c.ask("/predict", {"instances": [ROW]}, token).status == 503
        finally:
            warm.set()
        c.wait_for(shop_export.name)
        for headers in ({}, {"authorization": "Bearer sésame"}, {"authorization": "sesame"}):
            assert c.ask("/predict", {"instances": [ROW]}, headers).status == 401
        assert {c.ask(path).status for path in ("/metrics", "/docs", "/v2/models/shop")} == {401}
        assert c.ask("/predict", {"instances": [ROW]}, token).status == 200


def tensor(name, values, binary):
    array = np.array(
        values, {"price": np.float32, "user": np.int64, "age": np.int32}.get(name, "O")
    )
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_the_scores(client, shop, shop_export, binary):
    rows = [row | {"price": row["price"] or 2.0} for row in make_rows(6)]
    columns = {name: [row[name] for row in rows] for name in ROW}
    columns["seen"] = [(bag + [""] * 3)[:3] for bag in columns["seen"]]
    wanted = [triton.InferRequestedOutput("probability", binary_data=binary)]
    with triton.InferenceServerClient(client.address, network_timeout=600) as server:
        assert server.is_server_live() and server.is_server_ready()
        assert server.is_model_ready("shop", shop_export.name)
        assert not server.is_model_ready("shop", "7") and not server.is_model_ready("other")
        assert server.get_server_metadata()["name"] == "recjax"
        assert {each["name"] for each in server.get_model_metadata("shop")["inputs"]} == set(ROW)

        inputs = [tensor(name, values, binary) for name, values in columns.items()]
        result = server.infer("shop", inputs, outputs=wanted, request_id="first")
        assert_close(result.as_numpy("probability"), shop.scores(rows))
        assert result.get_response()["id"] == "first"

        rest, context = split(rows)
        inputs = [tensor(n, v[:1] if n in context else v, binary) for n, v in columns.items()]
        served = server.infer("shop", inputs).as_numpy("probability")
        assert_close(served, shop.scores([context | row for row in rest]))
        with pytest.raises(InferenceServerException, match="there is no column 'seen'"):
            server.infer("shop", inputs[:-1])


@pytest.mark.parametrize(
    ("change", "data"),
    [
        ({"parameters": {"binary_data_size": 9}}, b"12345678"),
        ({"parameters": {"binary_data_size": 7}}, b"1234567"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, b"\2\0\0\0a"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, b"\1\0\0\0\xff"),
        ({"shape": [1, 2**70], "data": [1]}, b""),
        ({"datatype": "BF16", "data": [1]}, b""),
    ],
)
def test_a_damaged_tensor_is_named(client, change, data):
    text = json.dumps({"inputs": [{"name": "age", "datatype": "INT64", "shape": [1]} | change]})
    headers = {"inference-header-content-length": str(len(text))}
    answer = client.ask("/v2/models/shop/infer", text.encode() + data, headers)
    assert answer.status == 400 and "'age'" in answer.content["error"]


def test_the_documents_examples_are_scored(client):
    schemas = client.ask("/openapi.json").content["components"]["schemas"]
    for path, name in [("/predict", "Instances"), ("/v2/models/shop/infer", "Tensors")]:
        assert client.ask(path, schemas[name]["examples"][0]).status == 200
    assert "seen (list, text)" in client.ask("/docs").content
    assert "/docs" in client.ask("/nothing").content["error"]


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schema, statuses = schemathesis.openapi.from_url(f"{client.url}/openapi.json"), set()
    for path in ("/predict", "/v2/models/{name}/infer"):
        for mode in schemathesis.GenerationMode:

            @hypothesis.settings(max_examples=25, suppress_health_check=hypothesis.HealthCheck)
            @hypothesis.given(schema[path]["POST"].as_strategy(generation_mode=mode))
            def check(case):
                response = case.call(timeout=600)
                assert response.status_code < 500
                statuses.add(response.status_code)

            check()
    assert {200, 400} <= statuses
