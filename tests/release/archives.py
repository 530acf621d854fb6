from pathlib import Path

from tests.support import archives


def unpack(shell, name):
    archives.unpack(Path(__file__).parent / f"{name}.tar.gz", shell.folder)
