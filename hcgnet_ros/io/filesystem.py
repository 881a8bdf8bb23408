"""Atomic writes and disk space checks."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hcgnet_ros.utils.errors import InputError

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same name, and move the file or directory made there to `path` on success.

    A killed process leaves the old content or the new, never a part. A storage error, such as a full disk, is raised
    as an OSError that names `path`.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as directory:
            temporary_path = Path(directory) / path.name
            yield temporary_path
            temporary_path.replace(path)
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def check_disk_space(path: Path, byte_count: int = 0) -> None:
    """Raise InputError unless `path` can be created with `byte_count` bytes. Call this before long work."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(bytes(1))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < byte_count:
        raise InputError(
            f"{path} needs at least {byte_count / 1e6:.0f} MB, and its disk has {free_bytes / 1e6:.0f} MB free"
        )
