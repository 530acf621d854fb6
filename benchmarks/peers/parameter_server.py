"""The MLP under ParameterServerStrategy: a coordinator, one ps and two workers."""

import collections

import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import WORKERS, Cluster, run_cluster


def coordinate(order: Order) -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights = tf_parts.dense_weights(data.MLP_WIDTHS, order.seed)
        adam = tf_parts.FusedAdam(weights)
    train, test = (data.fashion(order.fashion_dir, part) for part in ("train", "t10k"))
    gradients = tf_parts.mlp_gradients
    if order.settings["xla"]:
        gradients = tf.function(gradients, jit_compile=True)

    def step(images: tf.Tensor, labels: tf.Tensor) -> None:
        adam.apply(gradients([weight.read_value() for weight in weights], images, labels))

    @tf.function
    def steps(iterator: tf.data.Iterator) -> tf.Tensor:
        repeat = range if order.settings["unroll"] else tf.range
        for _ in repeat(order.settings["steps"]):
            strategy.run(step, next(iterator))
        return adam.step.read_value()

    def dataset() -> tf.data.Dataset:
        # Drawn on each worker, so that they shuffle differently.
        seed = tf.random.uniform([], maxval=1 << 30, dtype=tf.int64)
        return tf_parts.batches(train, data.IMAGE_BATCH, seed)

    iterator = iter(coordinator.create_per_worker_dataset(dataset))
    # Each worker traces and loads its data during its first call.
    for _ in range(WORKERS):
        coordinator.schedule(steps, (iterator,))
    coordinator.join()

    meter = Meter(order, lambda: data.mlp_accuracy([w.numpy() for w in weights], test))
    # A call is always waiting for each worker, where `join` would leave one idle.
    calls = collections.deque(coordinator.schedule(steps, (iterator,)) for _ in range(2 * WORKERS))
    while not meter.finished(int(adam.step.numpy()) * data.IMAGE_BATCH):
        calls.popleft().fetch()
        calls.append(coordinator.schedule(steps, (iterator,)))


def task(order: Order, cluster: Cluster, job: str, index: int) -> None:
    tf_parts.set_threads(order)
    if job == "chief":
        coordinate(order)
    else:
        config = tf_parts.session_config(order)
        tf.distribute.Server(cluster, job, index, protocol="grpc", config=config).join()


if __name__ == "__main__":
    run_cluster(task, Order.from_command_line(), chief_trains=False, chief=1, worker=WORKERS, ps=1)
