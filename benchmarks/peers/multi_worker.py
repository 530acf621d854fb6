"""The MLP under MultiWorkerMirroredStrategy, on two workers."""

import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import WORKERS, Cluster, run_cluster


def task(order: Order, cluster: Cluster, job: str, index: int) -> None:
    tf_parts.set_threads(order)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = tf_parts.dense_weights(data.MLP_WIDTHS, order.seed)
        adam = tf_parts.FusedAdam(weights)
    images, labels = data.fashion(order.fashion_dir, "train")
    share = (images[index::WORKERS], labels[index::WORKERS])
    iterator = iter(tf_parts.batches(share, data.IMAGE_BATCH, order.seed))
    gradients = tf_parts.mlp_gradients
    if order.settings["xla"]:
        gradients = tf.function(gradients, jit_compile=True)

    def step(images: tf.Tensor, labels: tf.Tensor) -> None:
        own = gradients([weight.read_value() for weight in weights], images, labels)
        adam.apply(tf.distribute.get_replica_context().all_reduce("MEAN", own))

    @tf.function
    def steps() -> None:
        for _ in tf.range(order.settings["steps"]):
            strategy.run(step, next(iterator))

    test = data.fashion(order.fashion_dir, "t10k")
    meter = Meter(order, lambda: data.mlp_accuracy([w.numpy() for w in weights], test))
    while True:
        steps()
        if index == 0 and meter.finished(int(adam.step.numpy()) * data.IMAGE_BATCH * WORKERS):
            return


if __name__ == "__main__":
    run_cluster(task, Order.from_command_line(), worker=WORKERS)
