"""TensorFlow Serving's clients get what stock TensorFlow computes from the export."""

import base64
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

import trainer
from tests.support import harness, jobs, records, tables
from tests.support.server import MODEL, Server, exported, read

COLUMNS = {
    "age": [20.0, np.nan, 25.0],
    "town": ["Zürich", "", "Rome"],
    "price": [-50.0, 3.5, 100.0],
    "tags": [["red", "green"], ["", ""], ["blue", ""]],
    "day": [19783.0, 19790.0, np.nan],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
SPEC = {"name": "model"}


class Shop(trainer.WideAndDeep):
    signatures = {"centred": ["centred"], "town": ["town_bytes"], "row": ["row"]}  # noqa: RUF012

    def forward(self, features, context):
        price = features["price"]
        own = {
            "centred": price - tf.reduce_mean(price),
            "town_bytes": tf.as_string(features["town"]),
        }
        own["row"] = tf.gather(tf.range(3.0), tf.cast(price > 1e6, tf.int32) * 5)
        asked = {f"_{name}": value for name, value in own.items()} if context.training else own
        return super().forward(features, context) | asked


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with harness.Shell(tmp_path_factory.mktemp("served")) as shell:
        source = trainer.TableSource(tables.save(shell.folder, tables.text()))
        jobs.train(shell.train_dir, model=Shop(), train_data=source, export=True)
        (export,) = (shell.train_dir / "export").iterdir()
        yield shell, Server(shell), export, exported(export, **COLUMNS)["probabilities"]


@pytest.fixture
def server(served):
    return served[1]


def close(found, expected):
    np.testing.assert_allclose(found, expected, 0, 1e-6)


def test_rest_takes_rows_columns_and_examples(served):
    _, server, export, expected = served
    reply = server.send(f"{MODEL}/versions/{export.name}:predict", {"instances": ROWS})
    assert reply.step == 3
    close([row["probabilities"] for row in reply.body["predictions"]], expected)
    close(server.answer(inputs=COLUMNS)["probabilities"], expected)
    typed = [
        ROWS[0] | {"age": 20, "day": "2024-03-01", "tags": "red|green", "unused": {"a": 1}},
        ROWS[1] | {"age": None, "town": None, "tags": []},
        ROWS[2] | {"age": "25", "town": {"b64": "Um9tZQ=="}, "tags": ["blue"], "day": None},
    ]
    close([server.answer(instances=[row])[0]["probabilities"] for row in typed], expected)

    shared = {"context": {"age": 20}, "examples": [{**typed[0], "age": None, "price": [-50]}]}
    for name in ({}, {"signature_name": "classification"}):
        (scores,) = server.answer("classify", **shared, **name)
        assert [label for label, _ in scores] == ["no", "yes"]
        close([score for _, score in scores], expected[0])
    serialized = {"b64": base64.b64encode(records.example(ROWS[0])).decode()}
    (found,) = server.answer(signature_name="examples", instances=[serialized])
    close(found["probabilities"], expected[0])
    assert server.answer(signature_name="town", instances=[""]) == [{"b64": "MA=="}]


def test_rest_describes_the_model(served):
    _, server, export, _ = served
    status = {"error_code": "OK", "error_message": ""}
    assert server.send(MODEL).body == {
        "model_version_status": [{"version": export.name, "state": "AVAILABLE", "status": status}]
    }
    signatures = server.send(f"{MODEL}/metadata").body["metadata"]["signature_def"]["signature_def"]
    assert signatures["serving_default"]["inputs"]["town"]["dtype"] == "DT_STRING"
    assert (server.send("/healthz").status, server.metric("step")) == (200, 3)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/models/other", None, 404, "This server has 'model'"),
        (f"{MODEL}/versions/1:predict", {"instances": ROWS}, 404, "Version 1"),
        ("/v2", None, 404, "POST to"),
        (f"{MODEL}:predict", None, 405, "POST to"),
        (f"{MODEL}:classify", {"examples": [{"agee": 1}]}, 400, "none of the model's features"),
        (f"{MODEL}:recommend", {"instances": ROWS}, 404, "--items"),
        (f"{MODEL}:regress", {"examples": ROWS}, 400, "no signature to regress with"),
        (f"{MODEL}:classify", {"examples": [{"age": "old"}]}, 400, "'age'"),
        *(
            (f"{MODEL}:predict", *case)
            for case in [
                (b"{oops", 400, "not JSON"),
                (b"\xff", 400, "not JSON"),
                (b"[" * 10**6, 400, "nested too deeply"),
                ([], 400, "a JSON object"),
                ({"instances": []}, 400, "an entry for each row"),
                ({"instances": [1]}, 400, "Name each"),
                ({"instances": ROWS, "inputs": COLUMNS}, 400, "either"),
                ({"instances": ROWS, "signature_name": "twon"}, 400, "Did you mean 'town'"),
                ({"instances": [{"agee": 1}]}, 400, "lacks the input 'age'"),
                ({"instances": [ROWS[0] | {"age": "old"}]}, 400, "'old'"),
                ({"instances": [ROWS[0] | {"day": 1709251200000}]}, 400, "Give a date"),
                ({"instances": [ROWS[0] | {"age": [[1]]}]}, 400, "single value"),
                ({"instances": [ROWS[0] | {"town": "\ud800"}]}, 400, "'town'"),
                ({"inputs": COLUMNS | {"age": [1]}}, 400, "same number of rows"),
                ({"instances": [{}] * 10_001}, 413, "10,001 rows"),
                ({"instances": ROWS * 100 + [ROWS[0] | {"tags": ["a"] * 10**5}]}, 413, "padded"),
            ]
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, path, body, status, words):
    reply = server.send(path, body)
    assert reply.status == status and words in reply.body["error"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.connect() as link:
        link.request("POST", f"{MODEL}:predict", headers={"Content-Length": str(2**30)})
        assert read(link).status == 413


def test_requests_share_batches_but_no_errors_and_no_answers(server):
    def together(signature, prices):
        """The server finds them all there when it wakes."""
        links = [http.client.HTTPConnection("127.0.0.1", server.port, timeout=60) for _ in prices]
        server.command.send(signal.SIGSTOP)
        for link, own in zip(links, prices, strict=True):
            body = {"signature_name": signature, "inputs": own}
            link.request("POST", f"{MODEL}:predict", json.dumps(body))
        server.command.send(signal.SIGCONT)
        return [read(link) for link in links]

    replies = together("row", [[1e30 if n % 5 == 0 else n] for n in range(40)])
    assert [reply.status for reply in replies] == [400, 200, 200, 200, 200] * 8
    before = server.metric("batches_total")
    assert {reply.body["outputs"][0] for reply in together("row", [[n] for n in range(40)])} == {0}
    assert server.metric("batches_total") - before < 40
    centred = together("centred", [[1000.0 * n] for n in range(40)])
    assert [reply.body["outputs"] for reply in centred] == [[0]] * 40
    assert "depends on the other rows" in server.command.stderr


def test_grpc(served):
    _, server, export, expected = served
    inputs = {name: tf.make_tensor_proto(values) for name, values in COLUMNS.items()}
    example = tf.train.Example.FromString(records.example(ROWS[0]))
    given = {"example_list": {"examples": [example]}}
    with server.channel() as channel:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        request = predict_pb2.PredictRequest(model_spec=SPEC, inputs=inputs)
        request.output_filter.extend(["probabilities", "class"])
        reply, call = stub.Predict.with_call(request, 60)
        close(reply.outputs["probabilities"].float_val, expected.ravel())
        assert tf.make_ndarray(reply.outputs["class"]).shape == (3,) and len(reply.outputs) == 2
        assert ("trainer-step", "3") in call.trailing_metadata()
        assert reply.model_spec.version.value == int(export.name)

        asked = classification_pb2.ClassificationRequest(model_spec=SPEC, input=given)
        result = stub.Classify(asked, 60).result
        close([each.score for each in result.classifications[0].classes], expected[0])
        task = {"model_spec": SPEC, "method_name": tf.saved_model.CLASSIFY_METHOD_NAME}
        several = stub.MultiInference(
            inference_pb2.MultiInferenceRequest(tasks=[task], input=given)
        )
        assert several.results[0].classification_result == result

        asked = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=SPEC)
        asked.metadata_field.append("signature_def")
        signatures = get_model_metadata_pb2.SignatureDefMap()
        assert stub.GetModelMetadata(asked, 60).metadata["signature_def"].Unpack(signatures)
        assert set(signatures.signature_def["serving_default"].inputs) == set(COLUMNS)
        asked = get_model_status_pb2.GetModelStatusRequest(model_spec=SPEC)
        states = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(asked, 60)
        assert [each.version for each in states.model_version_status] == [int(export.name)]

        huge = tf.make_tensor_proto(1.0, shape=[10**9])
        for change, code in [
            ({"model_spec": {"name": "other"}}, grpc.StatusCode.NOT_FOUND),
            ({"inputs": inputs | {"town": inputs["age"]}}, grpc.StatusCode.INVALID_ARGUMENT),
            ({"inputs": inputs | {"age": huge}}, grpc.StatusCode.RESOURCE_EXHAUSTED),
        ]:
            with pytest.raises(grpc.RpcError) as refused:
                stub.Predict(
                    predict_pb2.PredictRequest(**{"model_spec": SPEC, "inputs": inputs} | change)
                )
            assert refused.value.code() == code


@pytest.mark.slow
def test_a_regression_and_the_end_of_a_server(shell):
    server = Server(shell, is_ready=False)
    assert [server.send(path).status for path in ("/healthz", "/readyz", MODEL)] == [200, 503, 503]
    for flags in ([f"--port={server.port}"], ["--port=0", f"--grpc_port={server.grpc_port}"]):
        assert "Cannot listen" in shell.refused("serve", *flags)
    data = trainer.ArraySource({"row": np.int32([1, 7, 7])}, np.zeros(3, "f"))
    jobs.train(shell.train_dir, model=jobs.Tally(), train_data=data, export=True)
    server.wait_for_step(1)
    seen = pytest.approx([2 / 3 / 64, 0])
    assert server.answer("regress", examples=[{"row": 7}, {"row": 2}]) == seen
    examples = [tf.train.Example.FromString(records.example({"row": row})) for row in (7, 2)]
    asked = regression_pb2.RegressionRequest(
        model_spec=SPEC, input={"example_list": {"examples": examples}}
    )
    with server.channel() as channel:
        result = (
            prediction_service_pb2_grpc.PredictionServiceStub(channel).Regress(asked, 60).result
        )
    assert [each.value for each in result.regressions] == seen
    assert [server.call("predict", inputs=[v]).status for v in (1.5, 2**32 + 7, None)] == [400] * 3

    def is_refusing():
        with ThreadPoolExecutor() as pool:
            return pool.submit(server.send, "/healthz").exception()

    body = json.dumps({"instances": [7, 2]}).encode()
    with server.connect() as link:
        link.request("POST", f"{MODEL}:predict", body[:5], {"Content-Length": str(len(body))})
        assert server.step == 1
        server.command.send(signal.SIGTERM)
        server.wait_until(is_refusing)
        link.send(body[5:])
        assert read(link).body["predictions"] == seen
    server.command.wait(0)
