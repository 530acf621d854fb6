"""The benchmark harness's arithmetic. Nothing here is timed."""

import json

import pytest

from benchmarks import report, scaling
from benchmarks.order import ACCURACY, Order
from benchmarks.peers.meter import Meter
from benchmarks.results import Results, Spread

RATE = "examples_per_second"


def rates(*values):
    return [{RATE: value} for value in values]


def test_medians_ratios_and_merging(tmp_path):
    path = tmp_path / "results.json"
    Results(path).record("cnn", "trainer", rates(1, 1))
    Results(path).record("cnn", "Keras, tuned", rates(5000, 1000, 9000))
    assert Results(path).ratio("cnn", "trainer", ["Keras, tuned", "PyTorch"], RATE) is None
    Results(path).record("cnn", "PyTorch", rates(8000, 10000, 6000))
    Results(path).record("cnn", "trainer", rates(9000, 7000, 8400))

    results = Results(path)
    assert results.spread("cnn", "Keras, tuned", RATE) == Spread(5000, 1000, 9000)
    ratio = results.ratio("cnn", "trainer", ["Keras, tuned", "PyTorch"], RATE)
    assert ratio == Spread(1.05, 0.7, 1.5)
    assert "| 1.05 (0.70 to 1.50) |" in report.markdown(results)


def test_time_to_accuracy_needs_every_round_to_reach_it(tmp_path):
    results = Results(tmp_path / "results.json")
    reached = {RATE: 2000, "examples_to_accuracy": 7000}
    results.record("mlp", "trainer", [reached])
    assert results.spread("mlp", "trainer", "seconds_to_accuracy").median == 3.5
    results.record("mlp", "trainer", [reached, {RATE: 2000}])
    assert results.spread("mlp", "trainer", "seconds_to_accuracy") is None


def test_a_peers_window_leaves_out_evaluation_and_warm_up(tmp_path):
    order = Order(fashion_dir="", folder=str(tmp_path), seconds=2, target=ACCURACY)
    scores = iter([0.5, 0.9])
    timeline = {0: 3200, 10: 6400, 20: 12800, 30: 13000, 31: 14000, 32: 19000, 33: 24000}
    meter = Meter(order, lambda: next(scores), iter(timeline).__next__)
    assert [meter.finished(count) for count in timeline.values()] == [False] * 6 + [True]
    figures = json.loads((tmp_path / "result.json").read_text())
    assert figures == {"examples_to_accuracy": 12800, RATE: 5000}


def test_steps_at_the_edges_of_a_window_count_in_part():
    assert scaling.steps_between([0, 1, 2, 4, 8], 0.5, 5) == pytest.approx(2.75)
