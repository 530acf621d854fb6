"""`status --json`, and the metrics as a real Prometheus reads them."""

import json
import subprocess
import urllib.request

import pytest
import yaml

import trainer
from tests.support import days, harness, launching

RULES = harness.ROOT / "launch/alerts.yaml"


def test_status_as_json_has_the_gates_and_the_files(tmp_path):
    run = days.Run(tmp_path, part_gate=trainer.Gate("labels", at_most=0.9))
    days.write(run.data, 2, is_bad=True)
    run.train(1, 3)
    facts = json.loads(run.command("status", "--json"))
    assert facts["state"] == "finished" and facts["step"] == facts["saved_step"] == 2 * days.STEPS
    assert (facts["parts_rejected"], [*facts["rejected"]]) == (1, ["2.npz"])
    assert facts["unsaved_seconds"] == facts["data_lag_rows"] == facts["data_lag_parts"] == 0
    assert facts["deletable"] == run.command("status", "--deletable").split()
    assert [(task["task"], task["alive"]) for task in facts["tasks"]] == [("worker-0", False)]


def test_the_alert_rules_pass_promtool_and_fire(tmp_path):
    launching.need_programs("promtool")
    series = {"trainer_step": "5x40", 'trainer_state{state="running"}': "1x40"}
    summary = " is running, and has taken no step for half an hour."
    alert = {"exp_labels": {"severity": "critical"}, "exp_annotations": {"summary": summary}}
    test = {
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [
            {"eval_time": "35m", "alertname": "TrainerStalled", "exp_alerts": [alert]}
        ],
        "interval": "1m",
    }
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)


@pytest.mark.slow
def test_prometheus_scrapes_a_launch(shell):
    launching.need_programs("prometheus")
    metrics, own = (address.replace("localhost", "127.0.0.1") for address in shell.addresses(2))
    for day in (1, 2, 3):
        days.write(shell.folder / "data", day)
    hold = {"hooks": "[@At()]", "At__step": 6, "At__action": "wait", "At__path": shell.gate()}
    flags = days.flags(**hold, follow_secs=0.5, Operated__keyed=["vectors"], summary_steps=1)
    shell.start("launch", f"--metrics_port={metrics.split(':')[1]}", *flags)
    scrape = {"job_name": "a", "scrape_interval": "2s", "static_configs": [{"targets": [metrics]}]}
    config = {"scrape_configs": [scrape], "rule_files": [str(RULES)]}
    (shell.folder / "config.yaml").write_text(yaml.dump(config))
    command = ["prometheus", "--config.file=config.yaml", f"--web.listen-address={own}"]
    command.append("--storage.tsdb.path=series")
    shell.enter_context(launching.running(command, shell.folder / "server.log", cwd=shell.folder))

    def values():
        url = f"http://{own}/api/v1/query?query=%7Bjob%3D%22a%22%7D"
        try:
            with urllib.request.urlopen(url, timeout=10) as reply:
                series = json.load(reply)["data"]["result"]
        except OSError:
            return {}
        labels = ("__name__", "state", "task", "table")
        names = (" ".join(filter(None, map(each["metric"].get, labels))) for each in series)
        pairs = zip(names, series, strict=True)
        return {name.removeprefix("trainer_"): float(each["value"][1]) for name, each in pairs}

    def wait_for(wanted):
        harness.wait_until(
            lambda: wanted.items() <= values().items(), explain=lambda: str(values())
        )

    wait_for({"step": 6, "data_lag_parts": 1, "data_lag_rows": 32, "state running": 1})
    found = values()
    assert (
        found["unsaved_seconds"] > 0 and found["table_rows vectors"] > 0 and found["task_up ps-0"]
    )
    (shell.folder / "gate").unlink()
    wait_for({"saved_step": 12, "unsaved_seconds": 0, "data_lag_rows": 0, "state waiting": 1})
