"""TensorFlow Serving's gRPC services, on its own stubs."""

import functools
import queue
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.message import Message
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    input_pb2,
    model_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from trainer.errors import DataError
from trainer.server import examples, limits
from trainer.server.batching import overloaded
from trainer.server.endpoint import Arrays, Endpoint
from trainer.server.inputs import Input
from trainer.server.limits import Refusal
from trainer.server.metrics import Metrics
from trainer.server.service import CLASSIFY, PREDICT, REGRESS, Served, Service
from trainer.serving.warmup import length_delimited

Request = TypeVar("Request")
Reply = TypeVar("Reply")
_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
}
# The field in which TensorFlow Serving gives the values of each type. Its clients read them there.
_FIELDS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int_val"),
    **{name: f"{name}_val" for name in ("bool", "int64", "uint32", "uint64")},
    "float64": "double_val",
    "object": "string_val",
}
_MOST_TASKS = 16


def _counted(
    method: Callable[["GrpcServices", Request], tuple[Reply, int | None]],
) -> Callable[["GrpcServices", Request, grpc.ServicerContext], Reply]:
    """Makes a servicer's method of one that gives a reply and its step."""

    @functools.wraps(method)
    def call(self: "GrpcServices", request: Request, context: grpc.ServicerContext) -> Reply:
        began = time.monotonic()
        try:
            reply, step = method(self, request)
        except Exception as error:
            refusal = Refusal.of(error)
            self.metrics.count(method.__name__, time.monotonic() - began, refusal.status)
            context.abort(_CODES[refusal.status], str(refusal))
        if step is not None:
            context.set_trailing_metadata([("trainer-step", str(step))])
        self.metrics.count(method.__name__, time.monotonic() - began)
        return reply

    return call


class GrpcServices(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self.metrics = service, metrics

    def add_to(self, server: grpc.Server) -> None:
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, server)

    @_counted
    def Predict(self, request: predict_pb2.PredictRequest) -> tuple[Message, int | None]:
        served = self._find(request.model_spec)
        endpoint = served.endpoint(request.model_spec.signature_name, PREDICT)
        if unknown := set(request.output_filter).difference(endpoint.outputs):
            raise DataError(
                f"output_filter has {min(unknown)[:200]!r}. Give some of {endpoint.outputs}."
            )
        outputs, step = self._run(endpoint, endpoint.from_named(request.inputs, Input.from_proto))
        reply = predict_pb2.PredictResponse(model_spec=_spec(served, endpoint.name))
        for name in dict.fromkeys(request.output_filter or outputs):
            _fill(reply.outputs[name], outputs[name])
        return reply, step

    @_counted
    def Classify(
        self, request: classification_pb2.ClassificationRequest
    ) -> tuple[Message, int | None]:
        spec, result, step = self._infer(request.model_spec, CLASSIFY, request.input)
        return classification_pb2.ClassificationResponse(model_spec=spec, result=result), step

    @_counted
    def Regress(self, request: regression_pb2.RegressionRequest) -> tuple[Message, int | None]:
        spec, result, step = self._infer(request.model_spec, REGRESS, request.input)
        return regression_pb2.RegressionResponse(model_spec=spec, result=result), step

    @_counted
    def MultiInference(
        self, request: inference_pb2.MultiInferenceRequest
    ) -> tuple[Message, int | None]:
        fields = {CLASSIFY: "classification_result", REGRESS: "regression_result"}
        methods = {task.method_name for task in request.tasks}
        if not (0 < len(request.tasks) <= _MOST_TASKS and methods <= fields.keys()):
            raise DataError(f"Give 1 to {_MOST_TASKS} tasks, each with a method of {[*fields]}.")
        for _ in range(3):
            reply, steps = inference_pb2.MultiInferenceResponse(), set()
            for task in request.tasks:
                spec, result, step = self._infer(task.model_spec, task.method_name, request.input)
                reply.results.add(model_spec=spec, **{fields[task.method_name]: result})
                steps.add(step)
            if len(steps) == 1:
                return reply, step
        raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "Updates came between the tasks. Try again.")

    @_counted
    def GetModelMetadata(
        self, request: get_model_metadata_pb2.GetModelMetadataRequest
    ) -> tuple[Message, int | None]:
        served = self._find(request.model_spec)
        if set(request.metadata_field) != {"signature_def"}:
            raise DataError("metadata_field must be 'signature_def'.")
        reply = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=_spec(served, ""))
        reply.metadata["signature_def"].Pack(served.signature_map())
        return reply, served.model.step

    @_counted
    def GetModelStatus(
        self, request: get_model_status_pb2.GetModelStatusRequest
    ) -> tuple[Message, int | None]:
        served = self._find(request.model_spec)
        return served.status(), served.model.step

    def _find(self, spec: model_pb2.ModelSpec) -> Served:
        if spec.version_label:
            raise Refusal(HTTPStatus.NOT_FOUND, "This server has no labels. Leave the version out.")
        return self._service.find(
            spec.name, spec.version.value if spec.HasField("version") else None
        )

    def _run(self, endpoint: Endpoint, inputs: Arrays) -> tuple[Arrays, int | None]:
        answers: queue.SimpleQueue[tuple[Arrays, int | None] | Exception] = queue.SimpleQueue()
        self._service.predicting.submit(endpoint.job(inputs), answers.put)
        try:
            answer = answers.get(timeout=2 * limits.PATIENCE_SECS)
        except queue.Empty:
            raise overloaded() from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _infer(
        self, spec: model_pb2.ModelSpec, method: str, given: input_pb2.Input
    ) -> tuple[model_pb2.ModelSpec, Message, int | None]:
        """Classifies or regresses some Examples."""
        served, shared = self._find(spec), given.example_list_with_context
        endpoint = served.endpoint(spec.signature_name, method)
        rows = examples.checked([*given.example_list.examples, *shared.examples])
        serialized = [row.SerializeToString() for row in rows]
        inputs = np.array(
            examples.with_context(serialized, shared.context.SerializeToString()), object
        )
        outputs, step = self._run(endpoint, {"inputs": inputs})
        if method == REGRESS:
            values = [{"value": value} for value in outputs["outputs"].ravel().tolist()]
            return (
                _spec(served, endpoint.name),
                regression_pb2.RegressionResult(regressions=values),
                step,
            )
        result = classification_pb2.ClassificationResult()
        for labels, scores in zip(outputs["classes"], outputs["scores"].tolist(), strict=True):
            pairs = zip(labels, scores, strict=True)
            result.classifications.add(classes=[{"label": label, "score": s} for label, s in pairs])
        return _spec(served, endpoint.name), result, step


def _spec(served: Served, signature: str) -> model_pb2.ModelSpec:
    version = {"value": served.model.version}
    return model_pb2.ModelSpec(name=served.name, version=version, signature_name=signature)


def _fill(proto: TensorProto, values: np.ndarray) -> None:
    proto.dtype = tf.as_dtype(values.dtype).as_datatype_enum
    for size in values.shape:
        proto.tensor_shape.dim.add(size=size)
    if values.dtype == np.float32:
        # On the wire, a list of floats is just their bytes.
        proto.MergeFromString(
            length_delimited(TensorProto.FLOAT_VAL_FIELD_NUMBER, values.tobytes())
        )
    elif values.dtype.name in _FIELDS:
        getattr(proto, _FIELDS[values.dtype.name]).extend(values.ravel().tolist())
    else:
        proto.tensor_content = values.tobytes()
