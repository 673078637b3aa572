"""Files on disk: reading them as they were at one moment, while a save may replace them, and making writes last."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hp.errors import ShardingError

MOST_OPEN = 128  # half of the lowest usual limit on a process's open files
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


class Damaged(ShardingError):
    """A file is not as it should be. It is the file's fault, unless a save was replacing it."""


def damaged(file: Path, why: str) -> Damaged:
    return Damaged(f"{file} {why}. Restore it from a copy, or load another checkpoint.")


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Whatever goes wrong is the fault of this file."""
    try:
        yield
    except ShardingError:
        raise
    except FileNotFoundError:
        raise damaged(file, "is missing") from None
    except OSError as error:
        raise damaged(file, f"can't be read ({error})") from None
    except Exception as error:
        raise damaged(file, f"is cut short or altered ({type(error).__name__}: {error})") from error


def _version(file: Path | int) -> tuple[int, ...] | None:
    """What changes when a file is written or replaced. None if it is gone."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Snapshot:
    """The files of one load. An open file outlives its name, so a save can't take away those that are held open."""

    def __init__(self) -> None:
        self.held: dict[Path, BinaryIO] = {}
        self.versions: dict[Path, tuple[int, ...] | None] = {}  # of each file, when it was first seen

    def close(self) -> None:
        for stream in self.held.values():
            stream.close()

    def hold(self, file: Path) -> None:
        """Keep the file as it is now, if there is room. One that is missing is an error only when it is read."""
        if file not in self.held and len(self.held) < MOST_OPEN:
            with contextlib.suppress(OSError):
                self.held[file] = file.open("rb")
                self.versions.setdefault(file, _version(self.held[file].fileno()))

    @contextlib.contextmanager
    def open(self, file: Path) -> Iterator[BinaryIO]:
        """The file, at its start. Raises `Damaged` unless it stays the version that was first seen."""
        self.hold(file)
        with reading(file), contextlib.ExitStack() as stack:
            stream = self.held.get(file) or stack.enter_context(file.open("rb"))
            first = self.versions.setdefault(file, _version(stream.fileno()))
            stream.seek(0)
            yield stream
            if _version(stream.fileno()) != first:
                raise damaged(file, "changed while it was being read")

    def read(self, file: Path, length: int = -1) -> bytes:
        with self.open(file) as stream:
            return stream.read(length)

    def check_unwritten(self) -> None:
        """For files that were read through a mapping, which shows whatever is written to them in place."""
        for file, stream in self.held.items():
            if _version(stream.fileno()) != self.versions[file]:
                raise damaged(file, "changed while it was being read")

    def outdated(self) -> bool:
        """Whether any file that was seen has since been written, replaced or removed."""
        return any(_version(file) != version for file, version in self.versions.items())


def inside(folder: Path, name: str) -> Path:
    """A file that an index names."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"it names {name!r}, which is outside its folder")
    return folder / name


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    """Some network and FUSE file systems refuse to sync. A full or failing disk is still an error."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_file(stream: BinaryIO) -> None:
    """Make what was written outlast a power cut."""
    stream.flush()
    with _where_supported():
        os.fsync(stream.fileno())


def sync_folder(folder: Path) -> None:
    """Make a folder's new names outlast a power cut."""
    with _where_supported():
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def commit(temporary: Path, final: Path) -> None:
    sync_folder(final.parent)
    os.replace(temporary, final)
    sync_folder(final.parent)


def remove(*files: Path) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # a leftover does no harm, and the next save tries again
            file.unlink()
