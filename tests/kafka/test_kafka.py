"""A topic as training data, judged by how often each message's gradient was applied."""

import os
import signal

import numpy as np
import pytest

import trainer
from tests.support import harness, jobs
from tests.support.kafka import TOPIC, Broker, rows
from trainer.config.text import ConfigText
from trainer.kafka import parts, topic


@pytest.fixture
def broker():
    return Broker()


@pytest.fixture
def train(broker, tmp_path):
    def train(source=(), **settings):
        given = {"servers": broker.address, "types": {"row": "raw"}, **dict(source)}
        data = trainer.KafkaSource(topic=TOPIC, label="y", **given)
        return jobs.train(tmp_path, model=jobs.Tally(), train_data=data, batch_size=1, **settings)

    return train


def trained(train_dir):
    return np.repeat(np.arange(256), jobs.times_seen(train_dir, 1).round().astype(int)).tolist()


def alter(monkeypatch, keeps=lambda partition, offset: True, partitions=4):
    """The broker can neither compact a topic nor add partitions, so this hides part of it."""
    messages, offsets = topic.Topic.messages, topic.Topic.offsets
    monkeypatch.setattr(
        topic.Topic, "messages", lambda *given: (m for m in messages(*given) if keeps(*m[:2]))
    )
    monkeypatch.setattr(
        topic.Topic, "offsets", lambda *given: dict(sorted(offsets(*given).items())[:partitions])
    )


def test_each_message_counts_once_across_jobs_gaps_and_new_partitions(
    broker, train, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "_PART_MESSAGES", 30)
    broker.send(rows(0, 64))
    with monkeypatch.context() as patch:
        alter(patch, partitions=2)
        train()
    assert trained(tmp_path) == [row for row in range(64) if row % 4 < 2]
    broker.transact(rows(64, 80))
    broker.send([None, *rows(80, 83)], partition=0)
    alter(monkeypatch, lambda partition, offset: (partition, offset) != (3, 0))
    result = train()
    assert trained(tmp_path) == [row for row in range(83) if row != 3]
    assert train().step == result.step and "removed" not in str(result.parts)


def test_malformed_messages_are_counted_up_to_a_limit(broker, train, tmp_path, messages):
    pretty = b'\xef\xbb\xbf{\r\n "row": 40,\n "x": 1, "y": 0\n}'
    broker.send([*rows(0, 40), pretty, b"{", b"[1]", b"\xff"])
    train()
    assert (
        "3 new messages of 'events' are malformed, such as offset 10 of partition 1"
        in messages.text
    )
    broker.send([*rows(41, 50), *rows(200, 201, x="many"), *rows(201, 202, x=1e30), *rows(50, 60)])
    train()
    assert "2 new messages" in messages.text and trained(tmp_path) == [*range(60)]
    broker.send([*rows(60, 70), *[b"no"] * 10])
    with pytest.raises(trainer.DataError, match=r"over KafkaSource\.max_malformed"):
        train()
    train({"max_malformed": 0.5})
    assert trained(tmp_path) == [*range(70)]


def test_messages_that_disagree_with_the_others_are_malformed_in_any_part(
    broker, train, tmp_path, messages
):
    odd = [*rows(200, 201, x={"v": 1}), {"row": "oops", "x": 1, "y": 0}, {"row": 201, "x": 1}]
    broker.send([*rows(0, 20), *odd, *rows(20, 40)], partition=0)
    train()
    assert "3 new messages" in messages.text
    broker.send([*rows(40, 42, u={"a": 1}), *rows(202, 204, u="s")], partition=0)
    train()
    assert "2 new messages" in messages.text and trained(tmp_path) == [*range(42)]


def test_a_run_from_the_latest_offsets_keeps_them_until_it_has_a_part(broker, train, tmp_path):
    broker.send(rows(0, 16))
    with pytest.raises(trainer.DataError, match="There is no data"):
        train({"start": "latest"})
    broker.send(rows(16, 48))
    train({"start": "latest"})
    assert trained(tmp_path) == [*range(16, 48)]


def test_messages_that_retention_has_removed_are_named(broker, train, tmp_path, messages):
    broker.send(rows(0, 16), partition=0)
    train()
    for row in range(16, 48):
        broker.send(rows(row, row + 1, note="n" * 400_000), partition=0)
    result = train()
    kept = trained(tmp_path)[16:]
    assert 0 < len(kept) < 32 and kept == [*range(48 - len(kept), 48)]
    assert f"the offsets 16 to {kept[0] - 1} of partition 0" in messages.text
    assert result.parts[-1]["name"] == f"events@16 (after {kept[0] - 16} removed)"


def test_a_part_that_has_shrunk_while_half_trained_is_named(broker, train, tmp_path, monkeypatch):
    broker.send(rows(0, 32))
    train(max_steps=10)
    alter(monkeypatch, lambda partition, offset: offset)
    broker.send(rows(32, 40))
    with pytest.raises(trainer.DataError, match=r"has left 28.*accept_parts = \['events@0'\]"):
        train()
    train(accept_parts=["events@0"])
    assert trained(tmp_path)[10:] == [*range(32, 40)]


def test_a_broker_that_stays_away_ends_a_job_with_a_code_for_a_restart(shell, train, monkeypatch):
    monkeypatch.setattr(parts, "OUTAGE_SECS", 0.5)
    monkeypatch.setattr(topic, "_REQUEST_SECS", 0.2)
    with pytest.raises(trainer.DataError, match="out of reach") as raised:
        train({"servers": shell.addresses(1)[0]})
    assert raised.value.exit_code == 200
    with pytest.raises(trainer.ConfigError) as raised:
        train({"options": {"security.protocol": "hunter2"}})
    assert "security.protocol" in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.slow
def test_a_following_cluster_outlives_kills_and_its_broker_and_keeps_secrets(shell):
    broker = shell.enter_context(Broker.in_process())
    source = {"servers": broker.address, "topic": TOPIC, "label": "y", "types": {"row": "raw"}}
    source["options"] = "{'sasl.password': %WORD, 'sasl.username': 'hunter3', 'client.id': '${ID}'}"
    flags = jobs.flags(model="@Tally()", train_data="@KafkaSource()", batch_size=1, follow_secs=0.2)
    flags += [f"--gin.KafkaSource.{name}={value}" for name, value in source.items()]
    broker.send(rows(0, 40))
    job = shell.start("launch", "--workers=2", *flags, "--gin.WORD=hunter2", env={"ID": "a"})
    for turn, victim in enumerate(["ps-0", "worker-0", "worker-1"], 1):
        broker.send(rows(40 * turn, 40 * turn + 40))
        shell.wait_for_step(40 * turn + 1)
        os.kill(shell.pids()[victim], signal.SIGKILL)
    shell.wait_for_step(160)
    os.kill(broker.pid, signal.SIGSTOP)
    job.wait_for_text("out of reach")
    os.kill(broker.pid, signal.SIGCONT)
    broker.send(rows(160, 200))
    harness.wait_until(lambda: shell.result().get("step") == 200, explain=shell.logs)
    assert trained(shell.train_dir) == [*range(200)]
    files = [path for path in shell.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter" in path.read_bytes()]
    assert "KafkaSource.topic = 'events'" in (shell.train_dir / "config.gin").read_text()


def test_a_syntax_error_beside_a_secret_does_not_show_it(tmp_path):
    path = tmp_path / "a.gin"
    path.write_text("KafkaSource.options = {\n  'sasl.password':\n  'hunter2' x,\n}\n")
    with pytest.raises(trainer.ConfigError, match="line 3, is not valid gin") as raised:
        ConfigText([str(path)], [])
    assert "hunter2" not in str(raised.value)
