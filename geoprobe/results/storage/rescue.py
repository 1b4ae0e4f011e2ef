"""Saves a recovery copy of a result whose save failed.

The copy has no views, since drawing them may be what failed.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from geoprobe.core.display import shell_command
from geoprobe.core.errors import InputError
from geoprobe.results.record import Record
from geoprobe.results.storage.directories import write_directory
from geoprobe.results.storage.envelope import write_record
from geoprobe.results.storage.ownership import hash_file
from geoprobe.storage.files import cache_folder, scratch_folder


def _save_copy(parent: Path, record: Record) -> Path:
    """Saves `record` in a new directory below `parent`, and returns that directory.

    Its name has a hash of `record`, so a save that fails again leaves no second copy.
    """
    with scratch_folder(parent / record.FORMAT.name) as staged:
        staged.mkdir(mode=0o700, parents=True)  # the temporary directory is world-readable
        write_record(record, staged, views={})
        copy_path = (
            parent / f"geoprobe-{record.FORMAT.name}-{hash_file(staged / record.FORMAT.file)[:12]}"
        )
        write_directory(
            copy_path, record.FORMAT.name, lambda target: os.rename(staged, target), overwrite=True
        )
    return copy_path


def _save_recovery_copy(record: Record) -> str:
    """Saves `record` without its views, and returns a message with the path.

    The cache directory outlasts a cluster job. The temporary one is often on another disk.
    """
    kind = record.FORMAT.name
    for get_parent in (lambda: cache_folder() / "unsaved", tempfile.gettempdir):
        with contextlib.suppress(InputError, OSError):
            path = shell_command([str(_save_copy(Path(get_parent()), record))])
            return (
                f"The {kind} is kept in {path}; save it with `geoprobe report {path} --out FOLDER`."
            )
    return f"No copy of the {kind} could be kept in the cache or the temporary directory either."


@contextlib.contextmanager
def save_copy_on_failure(record: Record) -> Iterator[None]:
    """Saves a copy of the record if the block raises, and notes on the error where it is."""
    try:
        yield
    except Exception as error:
        error.add_note(_save_recovery_copy(record))
        raise
