"""S3 and stores like it, through boto3 and the usual AWS_* variables.

A folder is only a prefix that some keys share, and to rename is to copy and then delete. boto3
finds a bucket's region by itself.
"""

import contextlib
import errno
import fnmatch
import functools
import glob
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, NotRequired, TypedDict, cast

from trainer.errors import StorageOutage
from trainer.storage import fence
from trainer.storage.file_systems import REQUESTS_AT_ONCE, Files, Status, for_each, is_hidden

if TYPE_CHECKING:
    import datetime

    from botocore.client import BaseClient
    from botocore.exceptions import ClientError

SCHEME = "s3://"
# An upload may have 10,000 parts, so a file may have 335 GB.
_PART_BYTES = 32 << 20
# One request may copy 5 GB.
_COPY_BYTES = 1 << 30
_MOST_RACES = 20
_ADVICE = "See also AWS_ACCESS_KEY_ID, AWS_REGION and AWS_ENDPOINT_URL"
_ERRNO_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    408: errno.ETIMEDOUT,
    409: errno.EAGAIN,
    429: errno.EAGAIN,
    501: errno.ENOSYS,
}


class _Reply(TypedDict):
    """The fields that are used of S3's replies, and of the objects in a listing."""

    Body: bytes
    CommonPrefixes: NotRequired[list[dict[str, str]]]
    ContentLength: int
    Contents: NotRequired[list["_Reply"]]
    ETag: str
    Key: str
    LastModified: "datetime.datetime"
    NextContinuationToken: NotRequired[str]
    Size: int
    UploadId: str


# The version that this process last gave each file, which spares it asking before the next write.
_written: dict[str, str] = {}
_MOST_REMEMBERED = 1000


class S3FileSystem:
    """Each request is `retried` by itself, since a long listing or upload cannot begin again."""

    def __init__(self, retried: Callable[[str, Callable[[], _Reply]], _Reply]) -> None:
        self._retried = retried

    def status(self, path: str) -> Status:
        refusal: OSError = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if _split(path)[1] and not path.endswith("/"):
            try:
                found = self._on_object("head_object", path)
                return _status(found, found["ContentLength"])
            except OSError as error:
                refusal = error
        # A HEAD's refusal gives no reason, where a listing's does.
        if next(self._pages(_as_folder(path), MaxKeys=1)).get("Contents"):
            return Status(is_folder=True)
        raise refusal

    def listdir(self, path: str) -> list[str]:
        keys: set[str] = set()
        for page in self._pages(_as_folder(path), Delimiter="/"):
            keys.update(each["Key"] for each in page.get("Contents", ()))
            keys.update(each["Prefix"][:-1] for each in page.get("CommonPrefixes", ()))
        return list({os.path.basename(key) for key in keys} - {""})

    def walk(self, folder: str) -> Files:
        names = folder.rstrip("/").split("/")
        return self._matches(names, [], "").get("/".join(names), {})

    def glob(self, pattern: str) -> dict[str, Files]:
        names = pattern.rstrip("/").split("/")
        # The first three are "s3:", "" and the bucket.
        for depth, name in enumerate(names[3:], 3):
            if glob.has_magic(name) and not self._is_literal_folder(names, depth):
                prefix = re.split(r"[*?[]", name)[0]
                return self._matches(names[:depth], names[depth:], prefix)
        return {}

    def read(self, path: str, start: int, size: int, version: int | str | None = None) -> bytes:
        if not size:
            return b""
        options = {"IfMatch": version} if version else {}
        if start or size > 0:
            options["Range"] = f"bytes={start}-{start + size - 1 if size > 0 else ''}"
        try:
            return self._on_object("get_object", path, **options)["Body"]
        except EOFError:
            return b""

    def makedirs(self, path: str) -> None:
        pass

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        """Behind a fence, it replaces only a version that was there before the fence was checked.

        So a process that freezes after that check cannot undo what its successor writes.
        """
        if not fence.guards(path):
            self._on_object("put_object", path, Body=data)
            return
        if len(_written) > _MOST_REMEMBERED:
            _written.clear()
        version = _written.get(path)
        for _ in range(_MOST_RACES):
            fence.check(path)
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                _written[path] = self._replace(path, data, version)
                return
            version = None
            with contextlib.suppress(FileNotFoundError):
                version = self._on_object("head_object", path)["ETag"]
        raise OSError(errno.EAGAIN, "something else keeps writing it", path)

    def honours_conditions(self, path: str) -> bool:
        """Whether the store refuses to replace a version that is not there. It writes `path`."""
        self._on_object("put_object", path, Body=b"first")
        for version in (None, '"00000000000000000000000000000000"'):
            try:
                self._replace(path, b"second", version)
            except OSError as error:
                if error.errno == errno.EEXIST:
                    continue
                if error.errno not in (errno.ENOSYS, errno.EINVAL):
                    raise
            return False
        return True

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[BinaryIO]:
        upload = {"UploadId": self._on_object("create_multipart_upload", path)["UploadId"]}
        parts: list[dict[str, int | str]] = []

        def send(data: bytes) -> None:
            number = len(parts) + 1
            sent = self._on_object("upload_part", path, PartNumber=number, Body=data, **upload)
            parts.append({"PartNumber": number, "ETag": sent["ETag"]})

        try:
            stream = _PartStream(send)
            yield cast(BinaryIO, stream)
            if stream.unsent or not parts:
                send(bytes(stream.unsent))
            fence.check(path)
            self._complete(path, parts, upload)
        except BaseException:
            with contextlib.suppress(OSError, StorageOutage):
                self._on_object("abort_multipart_upload", path, **upload)
            raise

    def append(self, path: str, data: bytes) -> None:
        self._on_object("put_object", path, Body=self.read(path, 0, -1) + data)

    def sync(self, path: str) -> None:
        pass

    def rename(self, source: str, target: str) -> None:
        """A folder's own files come last. Nothing is deleted until all of it has been copied."""
        paths = [*self._objects(_as_folder(source))] or [source]

        def copy(path: str) -> None:
            self.copy(path, target + path.removeprefix(source))

        own = [path for path in paths if os.path.dirname(path) == source]
        for_each(source, copy, [path for path in paths if path not in own])
        for path in own:
            copy(path)
        self._delete(own)
        self._delete([path for path in paths if path not in own])

    def copy(self, source: str, target: str) -> None:
        from boto3.s3.transfer import TransferConfig

        bucket, key = _split(source)
        parts = TransferConfig(_COPY_BYTES, multipart_chunksize=_COPY_BYTES, use_threads=False)
        self._on_object("copy", target, CopySource={"Bucket": bucket, "Key": key}, Config=parts)

    def remove(self, path: str) -> None:
        self._delete([*self._objects(_as_folder(path))] or [path])

    def _delete(self, paths: Sequence[str]) -> None:
        for_each(SCHEME, functools.partial(self._on_object, "delete_object"), paths)

    def _replace(self, path: str, data: bytes, version: str | None) -> str:
        """Writes a file if it has this version, or with None if it is absent. Returns the new."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        return self._on_object("put_object", path, Body=data, **condition)["ETag"]

    def _complete(
        self, path: str, parts: list[dict[str, int | str]], upload: dict[str, str]
    ) -> None:
        try:
            self._on_object(
                "complete_multipart_upload", path, MultipartUpload={"Parts": parts}, **upload
            )
        except FileNotFoundError:
            # An attempt may have worked, and only its answer been lost.
            if not self._on_object("head_object", path)["ETag"].endswith(f'-{len(parts)}"'):
                raise

    def _is_literal_folder(self, names: Sequence[str], depth: int) -> bool:
        """Whether a name in a pattern is a folder's own, such as "run [v2]"."""
        if depth == len(names) - 1:
            return False
        folder = _as_folder("/".join(names[: depth + 1]))
        return bool(next(self._pages(folder, MaxKeys=1)).get("Contents"))

    def _matches(self, folder: list[str], globs: list[str], prefix: str) -> dict[str, Files]:
        """Matches globs below a folder, by one listing of the names that begin with `prefix`."""
        objects = self._objects("/".join([*folder, prefix]))
        found: dict[str, Files] = {}
        for path in sorted(objects, key=lambda path: path.split("/")):
            names = path.split("/")
            below = _unmatched(names[len(folder) :], globs)
            # A key that ends in a slash only marks a folder.
            if below is not None and names[-1] and not any(map(is_hidden, below)):
                match = "/".join(names[: len(names) - len(below)])
                found.setdefault(match, {})[path] = objects[path]
        return dict(sorted(found.items()))

    def _objects(self, prefix: str) -> dict[str, Status]:
        bucket, found = _split(prefix)[0], {}
        for page in self._pages(prefix):
            for each in page.get("Contents", ()):
                found[f"{SCHEME}{bucket}/{each['Key']}"] = _status(each, each["Size"])
        return found

    def _pages(self, prefix: str, **options: object) -> Iterator[_Reply]:
        options["Prefix"] = _split(prefix)[1]
        while True:
            page = self._request("list_objects_v2", prefix, **options)
            yield page
            if "NextContinuationToken" not in page:
                break
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _on_object(self, operation: str, path: str, **options: object) -> _Reply:
        return self._request(operation, path, Key=_split(path)[1], **options)

    def _request(self, operation: str, path: str, **options: object) -> _Reply:
        def attempt() -> _Reply:
            with _os_errors(path):
                reply = getattr(client(), operation)(Bucket=_split(path)[0], **options)
                if reply and "Body" in reply:
                    reply["Body"] = reply["Body"].read()
                return cast(_Reply, reply)

        return self._retried(path, attempt)


class _PartStream(io.RawIOBase):
    """Hands what is written to `send`, in equal parts. A flush sends nothing."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self.unsent = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.unsent += data
        while len(self.unsent) >= _PART_BYTES:
            self._send(bytes(self.unsent[:_PART_BYTES]))
            del self.unsent[:_PART_BYTES]
        return len(data)


@functools.cache
def client() -> "BaseClient":
    """This process's client. boto3 is imported only now, since that takes a while."""
    import boto3
    import botocore.config

    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    config = botocore.config.Config(
        connect_timeout=10,
        read_timeout=30,
        max_pool_connections=2 * REQUESTS_AT_ONCE,
        retries={"total_max_attempts": 1},
        # Without credentials, a public bucket can still be read.
        signature_version=None if session.get_credentials() else botocore.UNSIGNED,
        # Other stores than Amazon's may refuse its newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.client("s3", config=config)


# A forked task must not share its parent's connections.
os.register_at_fork(after_in_child=client.cache_clear)


@contextlib.contextmanager
def _os_errors(path: str) -> Iterator[None]:
    """Turns boto3's errors into OSErrors, by their class and their HTTP status."""
    import urllib3
    from botocore import exceptions

    connection_errors = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        urllib3.exceptions.HTTPError,
    )
    try:
        yield
    except exceptions.ClientError as error:
        raise _from_reply(error, path) from None
    except connection_errors as error:
        raise OSError(errno.EIO, str(error).rstrip("."), path) from None
    except (exceptions.BotoCoreError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise OSError(errno.EINVAL, f"{cause}. {_ADVICE}", path) from None


def _from_reply(error: "ClientError", path: str) -> OSError | EOFError:
    status, details = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]
    cause = (details.get("Message") or f"HTTP status {status}").rstrip(".")
    if status == 416:
        return EOFError(cause)
    if status == 412:
        return FileExistsError(errno.EEXIST, "another version has taken its place", path)
    # S3 gives a stalled upload the status 400.
    is_away = status >= 500 or details.get("Code") == "RequestTimeout"
    number = _ERRNO_BY_STATUS.get(status, errno.EIO if is_away else errno.EINVAL)
    if number in (errno.EACCES, errno.EINVAL):
        cause = f"{cause}. {_ADVICE}"
    return OSError(number, cause, path)


def _unmatched(names: Sequence[str], globs: Sequence[str]) -> Sequence[str] | None:
    """The names that are left once the globs have matched, or None. Only `_*` matches `_x`."""
    if not globs:
        return names
    if not names:
        return None
    is_visible = is_hidden(globs[0]) or not is_hidden(names[0])
    if globs[0] == "**":
        rest = _unmatched(names, globs[1:])
        return _unmatched(names[1:], globs) if rest is None and is_visible else rest
    if is_visible and fnmatch.fnmatchcase(names[0], globs[0]):
        return _unmatched(names[1:], globs[1:])
    return None


def _split(path: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = path.removeprefix(SCHEME).partition("/")
    return bucket, key


def _as_folder(path: str) -> str:
    return path.rstrip("/") + "/"


def _status(found: _Reply, size: int) -> Status:
    return Status(False, size, found["LastModified"].timestamp(), found["ETag"])
