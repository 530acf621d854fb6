"""Every access to a run's directory, which is local or behind TensorFlow's file layer.

Local paths do not import TensorFlow, so `status` and the launcher stay quick.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from types import ModuleType
from typing import Any, BinaryIO

from trainer.errors import ConfigError


def is_local(path: str) -> bool:
    return "://" not in path


def check_scheme(path: str) -> None:
    """Refuses a URL that TensorFlow has no file system for, without opening it."""
    if is_local(path):
        return
    import tensorflow as tf

    scheme = path.split("://")[0]
    if scheme not in map(os.fsdecode, tf.io.gfile.get_registered_schemes()):
        raise ConfigError(
            f"TensorFlow has no file system for {scheme}:// ({path}). Mount that storage as a "
            "folder on every task and give its path, or use gs://."
        )


@contextlib.contextmanager
def file_layer() -> Iterator[ModuleType]:
    """TensorFlow's file layer, raising the errors that local files would."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


@contextlib.contextmanager
def writing(train_dir: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {train_dir}: {error.strerror or error}. Give a --train_dir that is "
            "a writable folder with free space."
        ) from None


def exists(path: str) -> bool:
    if is_local(path):
        return os.path.exists(path)
    with file_layer() as gfile:
        return bool(gfile.exists(path))


def listdir(path: str) -> list[str]:
    """The sorted names in a folder; none when it is missing."""
    try:
        if is_local(path):
            return sorted(os.listdir(path))
        with file_layer() as gfile:
            return sorted(name.rstrip("/") for name in gfile.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def makedirs(path: str) -> None:
    if is_local(path):
        os.makedirs(path, exist_ok=True)
    else:
        with file_layer() as gfile:
            gfile.makedirs(path)


def read_bytes(path: str) -> bytes:
    if is_local(path):
        with open(path, "rb") as file:
            return file.read()
    with file_layer() as gfile, gfile.GFile(path, "rb") as file:
        return bytes(file.read())


def read_json(path: str) -> Any:
    """The file's value, or None when it is missing or garbled."""
    try:
        return json.loads(read_bytes(path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def write_text(path: str, text: str, *, durable: bool = True) -> None:
    """Makes the file appear whole or not at all. A durable file also survives a power cut."""
    folder, name = os.path.split(path)
    if not is_local(path):
        # An object store shows an object only once its upload is complete.
        with file_layer() as gfile:
            gfile.makedirs(folder)
            with gfile.GFile(path, "wb") as file:
                file.write(text.encode())
        return
    makedirs(folder or ".")
    temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(temporary, "w", encoding="utf-8") as file:
            file.write(text)
        if durable:
            sync(temporary)
        os.replace(temporary, path)
    except BaseException:
        remove(temporary)
        raise


@contextlib.contextmanager
def open_for_writing(path: str) -> Iterator[BinaryIO]:
    if is_local(path):
        with open(path, "wb") as file:
            yield file
    else:
        with file_layer() as gfile, gfile.GFile(path, "wb") as file:
            yield file


def write_json(path: str, value: object, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable=durable)


@dataclasses.dataclass(frozen=True)
class JsonFile:
    path: str

    def read(self) -> Any:
        return read_json(self.path)

    def write(self, value: object, *, durable: bool = True) -> None:
        write_json(self.path, value, durable=durable)

    def remove(self) -> None:
        remove(self.path)


def sync(path: str) -> None:
    """Waits until a local file is on the disk."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename(source: str, target: str) -> None:
    """Moves a file or a folder. On an object store a folder moves one file at a time."""
    if is_local(source):
        os.replace(source, target)
        return
    with file_layer() as gfile:
        if not gfile.isdir(source):
            gfile.rename(source, target, overwrite=True)
            return
        gfile.makedirs(target)
    for name in listdir(source):
        rename(os.path.join(source, name), os.path.join(target, name))
    remove(source)


def copy(source: str, target: str) -> None:
    """Copies a file that will never change, by a hard link where the file system has them."""
    if is_local(source) and is_local(target):
        remove(target)
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)
        return
    with file_layer() as gfile:
        gfile.copy(source, target, overwrite=True)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if not is_local(path):
            with file_layer() as gfile:
                (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)
