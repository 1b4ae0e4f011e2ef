"""Where geoprobe keeps files, and how it writes them whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from geoprobe.core.errors import InputError

_NAME_BYTES = 80  # with the rest of a scratch name, well within any file system's limit

PENDING_DIRECTORY = ".geoprobe-pending"
"""The subdirectory that holds a complete save until all of its files are installed."""


def cache_folder() -> Path:
    """`$GEOPROBE_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("GEOPROBE_CACHE") or platformdirs.user_cache_dir("geoprobe"))


def as_path(path: object, name: str) -> Path:
    """Checks a path that a user gave, and expands `~`. `name` is for the error message."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{name} must be a path, not {path!r:.40}.")
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise InputError(f"{path} starts with the home folder of an unknown user.") from error


def resolved(path: object, name: str = "folder") -> Path:
    """A user's path, made absolute and with symbolic links followed. `name` is for errors."""
    return Path(os.path.realpath(as_path(path, name)))


def scratch_name(path: Path) -> Path:
    """A hidden, unique path in the folder of `path`, so that renaming it to `path` is atomic."""
    start = os.fsencode(path.name)[:_NAME_BYTES].decode(errors="ignore")
    return path.with_name(f".{start}.{uuid.uuid4().hex}.partial")


@contextlib.contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Gives an unused hidden path beside `path`, and afterwards removes any folder made there."""
    scratch = scratch_name(path)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a hidden file to write, which becomes `path` if the block ends without an error.

    A file that is replaced passes on its mode.
    """
    path = as_path(path, "path")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(path)
    try:
        yield scratch
        with contextlib.suppress(OSError):  # there is none, or the file system has no modes
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes `content` so that others see the old file or the new one, and never a part."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)
