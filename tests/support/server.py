"""A real `serve` process, and clients of it."""

import contextlib
import http.client
import json
import re
import threading
from typing import NamedTuple

import grpc
import numpy as np
import tensorflow as tf
from prometheus_client.parser import text_string_to_metric_families

from tests.support import harness

MODEL = "/v1/models/model"


class Reply(NamedTuple):
    status: int
    body: object
    step: int | None


class Server:
    def __init__(self, shell, *flags, is_ready=True, env=None):
        self.command = shell.start("serve", "--port=0", "--grpc_port=0", *flags, env=env)
        self.command.wait_for_text("gRPC on port")
        ports = re.search(r":(\d+)/v1.* port (\d+)", self.command.stderr).groups()
        self.port, self.grpc_port = map(int, ports)
        if is_ready:
            self.wait_until(lambda: self.send("/readyz").status == 200)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def channel(self):
        return grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", [("grpc.enable_http_proxy", 0)])

    def send(self, path, body=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        with self.connect() as link:
            link.request("GET" if body is None else "POST", path, data)
            return read(link)

    def call(self, verb, **body):
        return self.send(f"{MODEL}:{verb}", body)

    def answer(self, verb="predict", **body):
        reply = self.call(verb, **body)
        assert reply.status == 200, reply.body
        (content,) = reply.body.values()
        return content

    @property
    def step(self):
        return self.send(MODEL).step

    def metric(self, name):
        families = text_string_to_metric_families(self.send("/metrics").body)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return values.get(f"trainer_serve_{name}")

    def wait_until(self, condition):
        return harness.wait_until(condition, explain=lambda: self.command.stderr)

    def wait_for_step(self, step):
        self.wait_until(lambda: self.step == step)

    @contextlib.contextmanager
    def asked(self, secs_between=0.01, may_be_unready=False, **body):
        """Asks again and again during the block. Gives the list of replies, none of which fails."""
        replies, is_over = [], threading.Event()

        def ask():
            while not is_over.wait(secs_between):
                try:
                    replies.append(self.call("predict", **body))
                    if may_be_unready and replies == [replies[0]._replace(status=503)]:
                        replies.clear()
                except OSError as error:
                    replies.append(Reply(0, repr(error), None))

        (thread := threading.Thread(target=ask)).start()
        try:
            yield replies
        finally:
            is_over.set()
            thread.join()
        assert replies and not [reply for reply in replies if reply.status != 200]


def read(link):
    response = link.getresponse()
    data, step = response.read().decode(), response.headers["Trainer-Step"]
    is_json = response.headers["Content-Type"] == "application/json"
    return Reply(response.status, json.loads(data) if is_json else data, step and int(step))


def exported(folder, signature="serving_default", **inputs):
    """What stock TensorFlow makes of an export."""
    model = tf.saved_model.load(str(folder))
    outputs = model.signatures[signature](**{n: tf.constant(v) for n, v in inputs.items()})
    return {name: values.numpy() for name, values in outputs.items()}


def assert_same_outputs(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, 1e-6, err_msg=name)
