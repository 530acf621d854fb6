"""Opens the archives of runs that earlier programs wrote."""

import subprocess


def unpack(archive, folder):
    # The filters of Python's tarfile came only with 3.11.4.
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True, timeout=60)
