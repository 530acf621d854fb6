"""The MLP under SyncReplicasOptimizer: one ps and two workers."""

import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import WORKERS, Cluster, run_cluster

v1 = tf.compat.v1


def task(order: Order, cluster: Cluster, job: str, index: int) -> None:
    v1.disable_eager_execution()
    config = tf_parts.session_config(order)
    server = tf.distribute.Server(cluster, job, index, config=config)
    if job == "ps":
        server.join()
    images, labels = data.fashion(order.fashion_dir, "train")
    share = (images[index::WORKERS], labels[index::WORKERS])
    here = f"/job:worker/task:{index}"
    with tf.device(here):
        iterator = v1.data.make_initializable_iterator(
            tf_parts.batches(share, data.IMAGE_BATCH, order.seed)
        )
    gradients = tf_parts.mlp_gradients
    if order.settings["xla"]:
        gradients = tf.function(gradients, jit_compile=True)
    with v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device=here)):
        weights = tf_parts.dense_weights(data.MLP_WIDTHS, order.seed)
        step = v1.train.get_or_create_global_step()
        own = gradients([weight.read_value() for weight in weights], *iterator.get_next())
        optimizer = v1.train.SyncReplicasOptimizer(v1.train.AdamOptimizer(data.ADAM_RATE), WORKERS)
        update = optimizer.apply_gradients(zip(own, weights, strict=True), step)
        # With no spare tokens the workers keep in lock-step, and no gradient is dropped.
        hook = optimizer.make_session_run_hook(index == 0, num_tokens=0)
    scaffold = v1.train.Scaffold()
    session = v1.train.MonitoredSession(
        v1.train.ChiefSessionCreator(scaffold, server.target, config)
        if index == 0
        else _WorkerCreator(scaffold, server.target, config),
        hooks=[hook],
    )
    # The bare session skips the hooks' Python on every step.
    bare = session.run_step_fn(lambda step_context: step_context.session)
    bare.run(iterator.initializer)
    train = bare.make_callable(update)
    test = data.fashion(order.fashion_dir, "t10k")
    meter = Meter(order, lambda: data.mlp_accuracy(bare.run(weights), test))
    while True:
        for _ in range(25):
            train()
        if index == 0 and meter.finished(int(bare.run(step)) * data.IMAGE_BATCH * WORKERS):
            return


class _WorkerCreator(v1.train.SessionCreator):
    """Looks for the chief ten times a second, where the stock creator looks every 30 s."""

    def __init__(self, scaffold: v1.train.Scaffold, target: str, config: v1.ConfigProto) -> None:
        self._scaffold, self._target, self._config = scaffold, target, config

    def create_session(self) -> v1.Session:
        self._scaffold.finalize()
        manager = v1.train.SessionManager(
            self._scaffold.local_init_op,
            self._scaffold.ready_op,
            self._scaffold.ready_for_local_init_op,
            recovery_wait_secs=0.1,
        )
        return manager.wait_for_session(self._target, self._config)


if __name__ == "__main__":
    run_cluster(task, Order.from_command_line(), worker=WORKERS, ps=1)
