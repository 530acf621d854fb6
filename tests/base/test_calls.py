"""On a server, each call is prepared on a graph that does not grow with the other tasks."""

import threading

import pytest
import tensorflow as tf

from tests.support import harness
from trainer import TaskSpec
from trainer.base import tf_private
from trainer.base.calls import Call, open_session
from trainer.base.graphs import scratch_variable
from trainer.cluster import server
from trainer.cluster.topology import Topology

v1 = tf.compat.v1
DEVICES = [f"/job:ps/task:{task}/device:CPU:0" for task in range(3)]
CONFIG = v1.ConfigProto(allow_soft_placement=True, device_filters=["/job:ps"])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The first of some ps tasks that all run in this process."""
    with harness.Shell(tmp_path_factory.mktemp("servers")) as shell:
        worker, *ps = shell.addresses(1 + len(DEVICES))
        cluster = tf.train.ClusterSpec({"worker": [worker], "ps": ps})
        tasks = [Topology(cluster, TaskSpec("ps", index)) for index in range(len(ps))]
        first, *_ = [server.start(task, CONFIG) for task in tasks]
    return first.server.target


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def setter(device, name):
    """A variable, and a call that gives it twice a number by way of a function."""
    with tf.device(device):
        variable, value = scratch_variable([], tf.float32, name), v1.placeholder(tf.float32, [])
        doubled = tf.function(lambda: 2 * value)()
        return variable, Call([variable.assign(doubled, read_value=False)], [value])


def test_the_session_and_all_calls_have_the_same_variables(target):
    variables, setters = zip(*(setter(device, "shared") for device in DEVICES), strict=True)
    with tf.device(DEVICES[0]):
        total = Call([tf.add_n(variables)])
    with open_session(target, CONFIG) as session:
        for number, call in enumerate(setters, 1):
            call(number)
        assert session.run(variables) == (2, 4, 6)
        session.run(variables[1].assign(10))
        assert total() == [18]


def test_a_calls_graph_does_not_grow_with_the_tasks(target, monkeypatch):
    sizes, make_callable = [], tf_private.make_callable

    def measured(session, *arguments):
        sizes.append(len(session.graph.get_operations()))
        return make_callable(session, *arguments)

    monkeypatch.setattr(tf_private, "make_callable", measured)
    for devices in (DEVICES[:1], DEVICES):
        with tf.Graph().as_default():
            for device in devices:
                setter(device, "sized")
            open_session(target, CONFIG).close()
    assert sizes == [sizes[0]] * 4


def test_a_call_that_asks_for_a_gpu_is_placed_with_the_model(target, graph, monkeypatch):
    graphs = []
    monkeypatch.setattr(tf_private, "make_callable", lambda s, *_: graphs.append(s.graph))
    setter("/job:ps/task:0/device:GPU:0", "placed")
    open_session(target, CONFIG).close()
    assert graphs == [graph]


def test_closing_the_session_ends_the_calls_that_wait(target):
    waits, begun, errors = [], [], []
    for number, device in enumerate(DEVICES):
        with tf.device(device):
            arrivals = tf.queue.FIFOQueue(1, [tf.bool], shared_name=f"arrivals_{number}")
            begun.append(arrivals.size())
            with tf.control_dependencies([arrivals.enqueue([True])]):
                waits.append(Call([tf.queue.FIFOQueue(1, [tf.bool]).dequeue()]))

    def wait(call):
        with pytest.raises(tf.errors.CancelledError) as error:
            call()
        errors.append(error)

    with open_session(target, CONFIG) as session:
        for call in waits:
            threading.Thread(target=wait, args=(call,), daemon=True).start()
        harness.wait_until(lambda: all(session.run(begun)))
    harness.wait_until(lambda: len(errors) == len(waits))
