import numpy as np
import pytest
import tritonclient.http as triton

import recjax
from tests.retrieval.test_retrieval import shop as catalogue_shop
from tests.server.servers import serving

__all__ = ["catalogue_shop"]


@pytest.mark.slow
def test_a_retrieval_model_answers_top_k(catalogue_shop):
    folder, queries = catalogue_shop[0] / "_model", catalogue_shop[1][:2]
    predictor, seen = recjax.Predictor(folder), [query["item_history"] for query in queries]
    with serving(folder, lambda _: predictor) as client:
        found = client.predict(queries, parameters={"top_k": 40, "exclude": seen}).content
        expected = predictor.top_k(queries, 40, exclude=seen)
        for row, items, scores, own in zip(found["predictions"], *expected, seen, strict=True):
            count = 32 - len(set(own))
            assert row == {"items": items[:count].tolist(), "scores": scores[:count].tolist()}

        columns = [("user", "INT64", np.int64), ("item_history", "BYTES", object)]
        inputs = []
        for name, datatype, dtype in columns:
            values = np.array([queries[0][name]], dtype)
            inputs.append(triton.InferInput(name, list(values.shape), datatype))
            inputs[-1].set_data_from_numpy(values)
        with triton.InferenceServerClient(client.address, network_timeout=600) as server:
            items = server.infer("shop", inputs, parameters={"top_k": 3}).as_numpy("items")
        assert [each.decode() for each in items[0]] == [*predictor.top_k(queries, 3).items[0]]

        for parameters, status in [
            ({"top_k": 0}, 400),
            ({"top_k": 2**20}, 413),
            ({"top_k": 3, "exclude": [["a"]]}, 400),
            ({"top_k": 3, "exclude": [[[1]], [{}]]}, 400),
            ({"top_k": 3, "signature": "item"}, 400),
            ({"exclude": seen}, 400),
        ]:
            assert client.predict(queries, parameters=parameters).status == status
        assert client.predict([], parameters={"top_k": 3}).content == {"predictions": []}
