"""Has a release print its manifests and store its configs, and archives them for test_samples.py.

Usage: python -m tests.release.make_samples CHECKOUT_OF_THE_RELEASE NAME
"""

import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.records import example, write_records

FORMATS = ("kubernetes", "tfjob", "compose", "slurm")
_JOB = ["--workers=2", "--ps=1", "--evaluator", "--start_new_model", "--gin.Trainer.max_steps=3"]
_VIDEOS = ["--gin.TRAIN_DATA={0}.tfrecord", "--gin.EVAL_DATA={0}.tfrecord"]
# Each shipped config, and its flags.
CONFIGS = {
    "digits": [
        "--gin.Trainer.hooks=[@EarlyStopping()]",
        "--gin.Trainer.eval_steps=1",
        "--gin.Adam.learning_rate=@ExponentialDecay()",
        "--gin.ExponentialDecay.initial_rate=0.01",
        "--gin.ExponentialDecay.decay_steps=10",
        "--gin.ExponentialDecay.decay_rate=0.5",
        "--gin.Devices.allow_growth=True",
        "--gin.worker/Devices.inter_op_threads=2",
    ],
    "tabular": ["--gin.TRAIN_DATA=table.csv"],
    "retrieval": ["--gin.TRAIN_DATA=table.csv", "--gin.QUERY=user", "--gin.ITEM=item"],
    "fashion_mlp": ["--gin.DATA_DIR=."],
    "fashion_cnn": ["--gin.DATA_DIR=."],
    "youtube8m": [flag.format("videos") for flag in _VIDEOS],
    "youtube8m_frames": [flag.format("frames") for flag in _VIDEOS],
}


def write_data(folder):
    rows = [f"u{row % 7},i{row % 5},{'yes' if row % 3 else 'no'}\n" for row in range(60)]
    (folder / "table.csv").write_text("".join(["user,item,liked\n", *rows]))
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 10, 28, 28) + bytes(range(28)) * 280
        (folder / f"{split}-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2I", 0x801, 10) + bytes(range(10))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    tagged = [{"id": f"v{index}", "labels": [index]} for index in range(4)]
    means = {"mean_rgb": [0.5] * 1024, "mean_audio": [0.5] * 128}
    write_records(folder / "videos.tfrecord", [example(each | means) for each in tagged])
    frames = {"rgb": [bytes(1024)], "audio": [bytes(128)]}
    write_records(folder / "frames.tfrecord", [example(each, frames) for each in tagged])


def main(checkout, name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "sample")
        folder.mkdir()
        variables = {"PYTHONPATH": checkout, "TRAINER_CACHE_DIR": f"{scratch}/cache"}

        def run(*arguments):
            command = [sys.executable, "-m", "trainer", *arguments]
            return subprocess.check_output(command, cwd=folder, env=os.environ | variables)

        write_data(folder)
        for platform in FORMATS:
            printed = run("manifest", f"--format={platform}", "--train_dir=run", *_JOB)
            (folder / f"{platform}.txt").write_bytes(printed)
        for config, flags in CONFIGS.items():
            if Path(checkout, "configs", f"{config}.gin").exists():
                brief = ["--gin.Trainer.max_steps=1", f"--train_dir={scratch}/{config}"]
                run(f"--gin_file={config}.gin", *flags, *brief)
                shutil.copy(f"{scratch}/{config}/config.gin", folder / f"stored_{config}.gin")
        with tarfile.open(Path(__file__).parent / f"samples/{name}.tar.gz", "w:gz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]), sys.argv[2])
