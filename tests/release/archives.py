import tarfile
from pathlib import Path


def unpack(shell, name):
    with tarfile.open(Path(__file__).parent / f"{name}.tar.gz") as archive:
        archive.extractall(shell.folder, filter="data")
