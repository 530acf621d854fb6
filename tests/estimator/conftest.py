import pytest

from tests.estimator.make_references import ARCHIVE, PROGRAMS
from tests.support import archives


@pytest.fixture
def start(shell):
    """Starts one of the programs, given the command's `flags` and then its own arguments."""

    def start(name, *arguments, flags=(), root=shell.folder, **options):
        command = ["estimator", f"--train_dir={root}", *flags, PROGRAMS / name, *arguments]
        return shell.start(*command, **options)

    return start


@pytest.fixture
def references(shell):
    archives.unpack(ARCHIVE, shell.folder)
    return shell.folder / "old", shell.folder / "new"
