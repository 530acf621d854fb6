"""The keeper restarts a task as a scheduler should: on codes from 128, and not for ever."""

import os
import signal
import subprocess
import sys

import pytest

from trainer.cluster.restarts import check_restarts
from trainer.errors import TrainerError

KEEP = """
import sys
from trainer.launchers import keeper
keeper._PAUSE_SECS = 0
sys.exit(keeper.keep(sys.argv[1:]))
"""


def keeper(script, limit="1", tally="sh"):
    return subprocess.Popen(
        [sys.executable, "-c", KEEP, "sh", "-c", script, str(tally)],
        env=os.environ | {"TRAINER_MAX_RESTARTS": limit},
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("ending", "starts", "code"),
    [
        ("exit 0", "0", 0),
        ("exit 1", "0", 1),
        ("exit 2", "0", 2),
        ("[ $TRAINER_RESTARTS = 1 ] || exit 200", "0 1", 0),
        ("[ $TRAINER_RESTARTS = 1 ] || kill -TERM $$", "0 1", 0),
        ("kill -KILL $$", "0 1 2", 137),
        ("rm $TRAINER_UNCOUNTED; echo >> $0; [ $(wc -l < $0) = 4 ] || exit 200", "0 0 0 0", 0),
    ],
)
def test_only_codes_from_128_are_retried(tmp_path, ending, starts, code):
    with keeper(f"echo $TRAINER_RESTARTS; {ending}", tally=tmp_path / "n") as process:
        assert (process.stdout.read().split(), process.wait()) == (starts.split(), code)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_task_and_ends_the_restarts(number):
    trap = f"trap 'echo saved; exit {128 + number}' {int(number)}"
    with keeper(f"{trap}; echo started; while :; do sleep 0.05; done") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == ("saved\n", 128 + number)


def test_a_missing_limit_is_refused():
    with keeper("echo started", limit="") as process:
        assert (process.stdout.read(), process.wait()) == ("", 2)


def test_only_the_start_past_the_limit_fails():
    check_restarts({}, "ps-0")
    check_restarts({"TRAINER_RESTARTS": "3", "TRAINER_MAX_RESTARTS": "3"}, "ps-0")
    with pytest.raises(TrainerError, match=r"ps-0 .* 4 times"):
        check_restarts({"TRAINER_RESTARTS": "4", "TRAINER_MAX_RESTARTS": "3"}, "ps-0")
