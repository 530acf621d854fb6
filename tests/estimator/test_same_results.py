"""Each kind of Estimator goes on from what TensorFlow 2.15 wrote, and gets what that got."""

import numpy as np
import pytest
import tensorflow as tf

from tests.estimator.make_references import LAST
from tests.support import jobs
from tests.support.marks import slow

CUSTOM = ["clipped_with_a_schedule", "partitioned", "two_optimizers", "batch_norm_and_averages"]
CUSTOM += ["accumulating", "with_a_snapshot"]
CUSTOM += ["plain_assigns", "recurrent", "keras_layers", "for_a_tpu", "v1_behavior"]
CANNED = ["linear_v2", "deep_v2", "combined_v2", "combined_v1", "from_keras"]
CANNED += ["linear_v1", "deep_v1"]
ON_A_CLUSTER = ["adam", "plain_assigns", "combined_v1", "batch_norm_and_averages"]


@pytest.mark.parametrize(
    ("kinds", "flags"),
    [
        slow((["adam", *CUSTOM], [])),
        slow((CANNED, [])),
        slow((ON_A_CLUSTER, ["--workers=1", "--ps=2"])),
    ],
)
def test_weights_and_slots_agree_after_100_steps(start, references, kinds, flags):
    old, new = references
    files = {path: path.read_bytes() for path in old.glob("*/model.ckpt-*")}
    start("kinds.py", old, LAST, *kinds, flags=flags).wait(secs=400)
    for kind in kinds:
        found, expected = jobs.weights(old / kind), jobs.weights(new / kind)
        assert expected["global_step"] == LAST
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, 1e-6, 1e-4, err_msg=f"{kind} {name}")
        listed = tf.train.get_checkpoint_state(old / kind).all_model_checkpoint_paths
        assert listed[-1].endswith(f"model.ckpt-{LAST}")
    assert {path: path.read_bytes() for path in files} == files


def test_no_kind_is_left_out(references):
    assert {"adam", *CUSTOM, *CANNED} == {path.name for path in references[0].iterdir()}
