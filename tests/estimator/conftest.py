import tarfile

import pytest

from tests.estimator.make_references import ARCHIVE, PROGRAMS


@pytest.fixture
def start(shell):
    """Starts one of the programs, given the command's `flags` and then its own arguments."""

    def start(name, *arguments, flags=(), root=shell.folder, **options):
        command = ["estimator", f"--train_dir={root}", *flags, PROGRAMS / name, *arguments]
        return shell.start(*command, **options)

    return start


@pytest.fixture
def references(shell):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(shell.folder, filter="data")
    return shell.folder / "old", shell.folder / "new"
