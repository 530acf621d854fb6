"""Symbolic links for the paths that TensorFlow would take for patterns, or cannot encode."""

import hashlib
import os
import re

from trainer import storage
from trainer.errors import ConfigError

# Not in the temporary folder, which each host may put somewhere else.
FOLDER = f"/tmp/trainer-links-{os.getuid()}"
_MISREAD = re.compile(r"[*?[\\\ud800-\udfff]")


def plain(folder: str) -> str:
    """A path by which TensorFlow can open a folder: its own, or a link alike on every host."""
    is_misread = _MISREAD.search(folder) and not storage.is_on_s3(folder)
    return _link(folder, folder, "") if is_misread else folder


def plain_prefix(prefix: str) -> str:
    """A prefix by which TensorFlow can open a checkpoint's files."""
    folder, stem = os.path.split(prefix)
    if not _MISREAD.search(stem):
        return os.path.join(plain(folder), stem)
    for name in storage.listdir(folder or "."):
        if name.startswith(stem + "."):
            _link(prefix, os.path.join(folder, name), name.removeprefix(stem))
    return _link(prefix, prefix, "")


def _link(name: str, target: str, suffix: str) -> str:
    """Makes a link to `target`, which is called by a hash of `name` and then `suffix`."""
    if not storage.is_local(target):
        raise ConfigError(f"TensorFlow cannot read {target}. Name it without *, ?, [ and \\.")
    links, target = FOLDER, os.path.abspath(target)
    digest = hashlib.blake2b(os.fsencode(os.path.abspath(name)), digest_size=12).hexdigest()
    link = os.path.join(links, digest + suffix)
    try:
        os.makedirs(links, 0o700, exist_ok=True)
        if os.lstat(links).st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        if not os.path.lexists(link):
            os.symlink(target, link)
    except FileExistsError:
        pass
    except OSError as error:
        raise ConfigError(
            f"TensorFlow can read {target} only through a link, which cannot be made in {links}: "
            f"{error.strerror or error}. Allow that, or use a name without *, ?, [ and \\."
        ) from None
    return link
