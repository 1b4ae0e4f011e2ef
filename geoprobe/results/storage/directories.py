"""Saves a result atomically: a hidden staging directory is filled, and then renamed.

An existing directory is never renamed or removed: it may be a shell's current directory or a mount
point, and may hold a user's files. There the new directory is renamed to `PENDING_DIRECTORY` inside
the old one, and its files are then installed over the old result's. While `PENDING_DIRECTORY`
exists it is complete, a load reads it, and the next save finishes the installation. So no step is
ever rolled back.

Other programs load exported models and ignore `PENDING_DIRECTORY`. So an export's `ENTRY_FILES` are
removed first and installed last, and its directory does not load in between.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from geoprobe.core.errors import notify
from geoprobe.models.model_files import ENTRY_FILES, is_loader_input, list_files
from geoprobe.results.storage import ownership
from geoprobe.results.storage.ownership import ADAPTER, CHECKPOINT, MANIFEST
from geoprobe.storage.destination import check_replaceable, check_unprotected, check_writable
from geoprobe.storage.files import PENDING_DIRECTORY, as_path, replacing, resolved, scratch_folder

DirectoryPath = str | os.PathLike[str]


def resolve_result_path(directory: DirectoryPath) -> Path:
    """Returns `directory`, or its `PENDING_DIRECTORY` if a save was killed before it finished."""
    path = as_path(directory, "folder")
    return path / PENDING_DIRECTORY if os.path.isdir(path / PENDING_DIRECTORY) else path


def _check_unprotected(directory: Path, names: Collection[str]) -> None:
    files = [directory / name for name in (*names, MANIFEST)]
    check_unprotected({*files, *(file.parent for file in files)})


def check_destination(directory: DirectoryPath, kind: str | None, overwrite: bool) -> None:
    """Raises `InputError` if a result of this `kind` may not be saved in `directory`.

    If `kind` is None, only the checks that hold for every kind are made.
    """
    directory = resolved(directory)
    if os.path.isdir(directory):
        _check_unprotected(directory, ownership.list_result_files(directory))
        if kind and not ownership.is_empty(directory):
            check_replaceable(
                directory, kind, ownership.detect_kind(resolve_result_path(directory)), overwrite
            )
    check_writable(directory / MANIFEST, f"{directory} cannot be made a folder for a result")


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` at their paths in `directory`. Not atomic, so pass a staging directory."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def _clear_paths(
    directory: Path, staged: Path, names: Collection[str], entry_files: Sequence[str]
) -> None:
    """Moves the user's files at the paths `names` in `directory` into a new `replaced-N`.

    A file is geoprobe's if it matches the manifest of `directory` or of `staged`, the incoming
    result. Such a file stays, unless it is one of `entry_files`, which are cleared first, in order.
    """
    old_hashes, new_hashes = map(ownership.read_manifest, (directory, staged))

    def is_owned(name: str) -> bool:
        if name not in names:  # it is the parent directory of one of the names
            return (directory / name).is_dir()
        if name == MANIFEST:
            return bool(old_hashes)
        hashes = old_hashes.get(name), new_hashes.get(name)
        return (directory / name).is_file() and ownership.hash_file(directory / name) in hashes

    candidates = (directory / f"replaced-{index}" for index in itertools.count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    for name in [*entry_files, *sorted({*names, *filter(None, map(os.path.dirname, names))})]:
        path = directory / name
        if path.is_symlink() or (path.exists() and not is_owned(name)):
            (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(backup_directory / name)
        elif name in entry_files:
            path.unlink(missing_ok=True)
    if backup_directory.exists():
        notify(
            "Files that were yours, edited, damaged or of an earlier release are kept in "
            f"{backup_directory}."
        )


def _install_file(staged_path: Path, path: Path) -> None:
    """Atomically replaces `path`. Tensor files are hard-linked, so that they take no more space."""
    with replacing(path) as scratch:
        if path.suffix == ".safetensors":
            with contextlib.suppress(OSError):  # the file system has no hard links
                scratch.hardlink_to(staged_path)
        if not scratch.exists():
            shutil.copyfile(staged_path, scratch)


def _install_files(staged: Path, directory: Path, outdated: Collection[str]) -> None:
    """Installs the files of `staged` in `directory`, and removes `outdated` ones. Idempotent."""
    incoming = ownership.list_relative_paths(staged)
    cleared = {*incoming, *outdated}
    entry_files = []
    if ownership.detect_kind(staged) in (CHECKPOINT, ADAPTER):
        entry_files = ENTRY_FILES
        cleared.update(entry_files, filter(is_loader_input, list_files(directory)))
    _clear_paths(directory, staged, cleared, entry_files)
    for name in set(outdated) - incoming:
        (directory / name).unlink(missing_ok=True)
    for subdirectory in set(map(os.path.dirname, outdated)) - {""}:
        with contextlib.suppress(OSError):  # it stays unless it is empty
            (directory / subdirectory).rmdir()
    # The old manifest is replaced last, since it tells the old result's files from a user's.
    final_names = [name for name in (*reversed(entry_files), MANIFEST) if name in incoming]
    for name in [*sorted(incoming.difference(final_names)), *final_names]:
        _install_file(staged / name, directory / name)


def _finish_save(directory: Path) -> None:
    if os.path.isdir(directory / PENDING_DIRECTORY):
        _install_files(
            directory / PENDING_DIRECTORY, directory, ownership.list_result_files(directory)
        )
        with scratch_folder(directory / "done") as trash:
            # It is renamed before its removal, since it must be complete while it has its name.
            (directory / PENDING_DIRECTORY).rename(trash)


def write_directory(
    directory: DirectoryPath, kind: str, write: Callable[[Path], None], overwrite: bool
) -> None:
    """Calls `write` to fill a staging directory, and installs that at `directory`."""
    check_destination(directory, kind, overwrite)
    directory = resolved(directory)
    _finish_save(directory)
    with scratch_folder(directory / "new" if directory.is_dir() else directory) as staged:
        write(staged)
        ownership.write_manifest(staged, {})
        check_destination(directory, kind, overwrite)  # another process may have saved there
        try:
            staged.rename(directory / PENDING_DIRECTORY if directory.is_dir() else directory)
            _finish_save(directory)
        except KeyboardInterrupt:
            _finish_save(directory)
            raise


def replace_views(directory: DirectoryPath, views: Mapping[str, bytes]) -> None:
    """Installs `views` in a saved result, and leaves its other files unchanged."""
    directory = resolved(directory)
    _check_unprotected(directory, views)
    _finish_save(directory)
    with scratch_folder(directory / "new") as staged:
        write_files(staged, views)
        ownership.write_manifest(staged, ownership.read_manifest(directory))
        _install_files(staged, directory, outdated=())
