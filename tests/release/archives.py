import subprocess
from pathlib import Path


def unpack(shell, name):
    subprocess.run(
        ["tar", "-xf", Path(__file__).parent / f"{name}.tar.gz", "-C", shell.folder],
        check=True,
        timeout=60,
    )
