"""The one rule for every path that geoprobe writes for a user.

What is there already is replaced only when asked, only by one of its own kind, and never when it is
write-protected. A command applies the rule before its work, and every write applies it again.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from geoprobe.core.display import with_article
from geoprobe.core.errors import InputError
from geoprobe.storage.file_kinds import FileKind
from geoprobe.storage.files import as_path, replacing, resolved, scratch_folder, write_atomically


def check_writable(file: Path, refusal: str) -> None:
    """Raises an `InputError` if `file`, a resolved path, cannot be created with its folders.

    The message is `refusal` and the cause. The check creates them on trial inside a hidden folder,
    since access rights alone would not show a full disk, a name that is too long, or one that the
    file system forbids.
    """
    nearest = next(folder for folder in file.parents if os.path.lexists(folder))
    try:
        with scratch_folder(nearest / "trial") as trial:
            write_atomically(trial / file.relative_to(nearest), b"trial")
    except OSError as error:
        cause = error.strerror if os.path.isdir(nearest) else f"{nearest} is no folder"
        raise InputError(f"{refusal} ({cause}); choose another place.") from error


def check_unprotected(paths: Iterable[Path]) -> None:
    """Refuses write-protected paths. The mode is checked too, since root may write anywhere."""
    for path in sorted(paths):
        if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            raise InputError(f"{path} is write-protected; choose another place.")


def check_replaceable(path: Path, kind: str, found: str | None, overwrite: bool) -> None:
    """Refuses to replace `path` unless `overwrite` is set and it holds a writable `kind`.

    `found` is the kind of thing that is there now, or None if that is unknown.
    """
    named = with_article(kind)
    if found != kind:
        raise InputError(
            f"{path} holds {with_article(found) if found else 'something else'}, and {named} "
            f"replaces only {named}; choose another place."
        )
    check_unprotected([path])
    if not overwrite:
        raise InputError(
            f"{path} holds {named} already; choose another place, or replace it with "
            "--overwrite (overwrite=True)."
        )


def check_file(path: object, kind: FileKind, overwrite: bool) -> Path:
    """Returns `path` as a `Path`, or raises an `InputError` if a `kind` may not be written there.

    An existing file must be of the same kind and writable, and needs `overwrite`.
    """
    file = as_path(path, "path")
    if os.path.exists(file):
        if not file.is_file():
            raise InputError(f"{file} is a folder or a device; give the name of a file.")
        check_replaceable(file, kind.name, kind.name if kind.describes(file) else None, overwrite)
    if file.suffix.lower() not in (*kind.suffixes, ""):
        raise InputError(
            f"A {kind.name} is not written as {file.suffix}; "
            f"end the name {file} in {' or '.join(kind.suffixes)}."
        )
    check_writable(resolved(file), f"{file} cannot be written")
    return file


@contextlib.contextmanager
def writing(path: object, kind: FileKind, overwrite: bool) -> Iterator[Path]:
    """Gives a hidden file to fill, which then becomes `path` if `check_file` allows it.

    If `path` is a symbolic link, the link stays and its target is written.
    """
    file = check_file(path, kind, overwrite)
    with replacing(resolved(file)) as scratch:
        yield scratch
        if os.path.exists(file):
            check_file(file, kind, overwrite)  # another process may have written it meanwhile
