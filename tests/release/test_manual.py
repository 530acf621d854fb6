"""The manual's examples work as they are printed, and its links lead somewhere."""

import contextlib
import csv
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.support import harness, jobs, keyed_job
from tests.support.marks import slow
from trainer.launchers.children import reserve_port
from trainer.roles import states

DOCS = harness.ROOT / "docs"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def run_script(text, folder):
    """What it printed, with its errors."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "start_new_session": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["bash", "-ec", text], **pipes, **options) as script:
        try:
            printed, _ = script.communicate(timeout=500)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGTERM)
    assert script.returncode == 0, printed
    return printed


@pytest.mark.slow
def test_the_story_of_a_shop(tmp_path):
    if not (harness.SHARED_DATA / "retail").exists():
        pytest.skip("../shared has no retail data")
    (tmp_path / "retail").symlink_to(harness.SHARED_DATA / "retail")
    story = [block for block in blocks("operating.md", "sh") if "--train_dir=R" not in block]
    printed = run_script("".join(story), tmp_path)
    assert "query_side/Country is new" in printed and printed.endswith("The exit code is 3.\n")
    assert re.findall(r"Warning: (\S+) scores far worse", printed) == ["2011-01-06.csv.gz"]
    parts = harness.read_json(tmp_path / "runs/shop/result.json")["parts"]
    later = {part["name"][8:10]: part["rejected"] for part in parts[20:]}
    assert later == {"04": False, "05": False, "07": False, "09": True, "10": False}
    sound = [tmp_path / "days" / part["name"] for part in parts if not part["rejected"]]
    products = pd.concat([pd.read_csv(path, dtype=str) for path in sound]).StockCode.nunique()
    assert len(keyed_job.table(tmp_path / "runs/shop", "item")) == products


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    printed = run_script("".join(blocks("tutorial.md", "sh")), tmp_path)
    assert printed.endswith("The predictions are the same.\n")
    first, killed = (
        harness.read_json(tmp_path / f"runs/{n}/result.json") for n in ("first", "killed")
    )
    assert first["metrics"]["auc"] == pytest.approx(0.88, abs=0.01)
    assert killed["restarts"] == 1, "the kill came too late"
    leaves, stays = csv.DictReader((tmp_path / "killed.csv").read_text().splitlines())
    assert float(leaves["probability_yes"]) > 0.9 and float(stays["probability_yes"]) < 0.1


@pytest.mark.slow
def test_the_model_trains_from_python_and_from_gin(shell):
    for language, name in (("python", "mine.py"), ("gin", "mine.gin")):
        (shell.folder / name).write_text(blocks("training.md", language)[0])
    subprocess.run([sys.executable, "mine.py"], cwd=shell.folder, check=True, timeout=240)
    shell.run("launch", "--workers=2", "--gin_file=mine.gin")
    for run in (shell.train_dir, shell.folder / "runs" / "from-python"):
        assert harness.read_json(run / "result.json")["metrics"]["accuracy"] > 0.97


@pytest.mark.parametrize(
    "command", [[], slow(["launch", "--workers=2", "--gin.Trainer.mode=sync"])]
)
def test_the_growing_source_trains_each_row_once_through_a_kill(shell, command):
    def add_clicks(users):
        with contextlib.closing(sqlite3.connect(shell.folder / "clicks.db")) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS clicks (user, item, clicked)")
            database.executemany("INSERT INTO clicks VALUES (?, 7, 1)", [(u,) for u in users])

    (shell.folder / "clicks.py").write_text(blocks("continual.md", "python")[0])
    (shell.folder / "clicks.gin").write_text(blocks("continual.md", "gin")[0])
    config = keyed_job.flags(model="@UserTally()", checkpoint_steps=2)
    flags = [*command, *(f for f in config if "train_data" not in f), "--gin_file=clicks.gin"]
    add_clicks(range(64))
    gate = shell.gate()
    job = shell.start(*flags, *jobs.held(7, gate, gate), "--gin.Trainer.follow_secs=0.1")
    job.wait_for_text("Waiting for data")
    add_clicks(range(64, 160))
    shell.wait_for_step(7)
    victims = [job.pid, *(shell.pids().values() if command else ())]
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    harness.wait_until(lambda: job.code and not any(map(harness.is_alive, victims)))
    add_clicks(range(160, 192))
    assert re.search("Resuming step [46] ", shell.run(*flags).stderr)
    assert [part["name"] for part in shell.result()["parts"]] == [
        "rows 1 to 64",
        "rows 65 to 160",
        "rows 161 to 192",
    ]
    assert keyed_job.counts(shell.train_dir, "users") == dict.fromkeys(range(192), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "top"), [("server.md", 3), ("../README.md", 5)])
def test_the_server_recommends_what_the_job_has_learnt(tmp_path, page, top):
    (tmp_path / "purchases").mkdir()
    pairs = [{"customer": n % 40, "product": f"A{n % 8}"} for n in range(4000)]
    pd.DataFrame(pairs).to_csv(tmp_path / "purchases/monday.csv", index=False)
    pd.DataFrame(pairs)[["product"]].to_csv(tmp_path / "products.csv", index=False)
    script = next(block for block in blocks(page, "sh") if ":recommend" in block)
    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
    script = script.partition("\n")[2].replace("8501", str(port))
    script = script.replace(" serve ", f" serve --port={port} --grpc_port=0 ")
    printed = run_script(f"{script}kill $(jobs -p)\nwait", tmp_path)
    items = json.loads(re.search(r'"items":(\[.*?\])', printed)[1])
    assert len(items) == top and items[0] == "A1"


def test_the_diagram_has_the_masters_moves():
    (diagram,) = blocks("architecture.md", "mermaid")
    in_words = (states.Event.FAULT, states.Event.TASK_STOPPING)
    assert set(re.findall(r"(\w+) --> (\w+): (.*)", diagram)) == {
        (state.name, following.name, event.name.lower().replace("_", " "))
        for state, moves in states.MOVES.items()
        for event, following in moves.items()
        if event not in in_words
    }


@pytest.mark.parametrize(
    "page", [*harness.ROOT.glob("*.md"), *DOCS.glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = Path(page.parent, path) if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
