"""Frees what earlier stores left on the ps tasks, which would otherwise keep it for ever.

A store's resources are named after its layout, so a master with another optimizer or model makes
new ones. Each ps keeps the list of the resources that it was last given. Nothing else could be
relied on to have that list, since a master may die at any moment.
"""

import json
from collections.abc import Mapping, Sequence

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import Session, scratch_variable, without_grappler
from trainer.updates.ledger import Ledger
from trainer.variables.group import Home
from trainer.variables.keyed.register import hash_table

v1 = tf.compat.v1
# For each kind of op that owns memory: how to get the handle of its resource, from the name.
_HANDLES = {
    "VarHandleOp": lambda name: tf.raw_ops.VarHandleOp(
        dtype=tf.float32, shape=None, shared_name=name
    ),
    "MutableDenseHashTableV2": hash_table,
}


def resources_of(home: Home) -> dict[str, str]:
    """The name and kind of each resource that a store has in the default graph."""
    return {
        op.get_attr("shared_name").decode(): op.type
        for op in v1.get_default_graph().get_operations()
        if op.type in _HANDLES and op.get_attr("shared_name").decode().startswith(home.name)
    }


def free_stale_stores(
    session: Session, home: Home, own: Mapping[str, str], generation_id: int
) -> None:
    """Frees all but a store's `own` resources. Call it before that store is filled.

    The generation must have claimed the ps tasks, and have disowned the weights that they hold.
    """
    # The names to free are not known before it runs.
    config = without_grappler(tf_private.config_of(session))
    with tf.Graph().as_default(), v1.Session(session.sess_str, config=config) as side:
        ledger = Ledger(home.devices, generation_id)
        for shard, device in enumerate(home.devices):
            with tf.device(device):
                listing = scratch_variable([], tf.string, f"store_resources/{shard}")
                held = json.loads(side.run(listing)) if side.run(listing.is_initialized()) else {}
                # A master that has been replaced must not free its successor's store.
                with tf.control_dependencies([ledger.permit(shard)]):
                    freed = _destroy([(n, kind) for n, kind in held.items() if n not in own])
                with tf.control_dependencies([freed]):
                    side.run(listing.assign(json.dumps(own), read_value=False))


def _destroy(resources: Sequence[tuple[str, str]]) -> tf.Operation:
    handles = [_HANDLES[kind](name) for name, kind in resources]
    return tf.group([tf.raw_ops.DestroyResourceOp(resource=handle) for handle in handles])
