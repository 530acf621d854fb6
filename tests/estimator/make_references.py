"""Has TensorFlow 2.15 train each kind of Estimator, and archives what it wrote.

Usage: python -m tests.estimator.make_references PYTHON_THAT_HAS_TENSORFLOW_2_15

The archive has each kind's model_dir at step `FIRST` under old/, and at step `LAST` under new/.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
ARCHIVE = Path(__file__).with_name("references.tar.xz")
FIRST, LAST = 5, 105


def train(python, root, step):
    subprocess.run([python, PROGRAMS / "kinds.py", root, str(step)], check=True)
    for folder in root.iterdir():
        shutil.rmtree(folder / "keras", ignore_errors=True)
        for path in list(folder.iterdir()):
            if path.stem != f"model.ckpt-{step}" or path.suffix == ".meta":
                path.unlink()
        name = f'"model.ckpt-{step}"'
        listing = f"model_checkpoint_path: {name}\nall_model_checkpoint_paths: {name}\n"
        (folder / "checkpoint").write_text(listing)


def main(python):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, step in (("old", FIRST), ("new", LAST)):
            train(python, Path(scratch), step)
            archive.add(scratch, name)


if __name__ == "__main__":
    main(sys.argv[1])
