"""Downloads a model's files from the Hugging Face hub, and reports why a download failed."""

__lazy_modules__ = ["huggingface_hub"]

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from geoprobe.core.errors import InputError
from geoprobe.core.progress import Delayed

MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000
"""The longest timeout of `poll` and `epoll`, which take milliseconds as a C int: about 24 days."""


def _clamp_timeouts() -> None:
    """Limits the hub client's timeouts to `MAX_TIMEOUT_SECONDS`, above which it overflows.

    Proxies advise such values for `HF_HUB_ETAG_TIMEOUT`. That variable overrides the client's
    `etag_timeout` argument, so the limit is applied to the constant that holds it.
    """
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        timeout = getattr(constants, name)
        setattr(constants, name, min(timeout, MAX_TIMEOUT_SECONDS))


def _describe_failure(error: BaseException, name: str, revision: str | None) -> str:
    """Returns the message for an exception that the hub client raised for the model `name`."""
    match error:
        case errors.HFValidationError():
            return f"The model {name!r} is neither a directory nor a hub name."
        case errors.GatedRepoError():
            return (
                f"The model {name!r} is gated: accept its terms on its page on the hub, and log in "
                "with `hf auth login` or set HF_TOKEN."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"The Hugging Face hub has no public model {name!r}; check its name, or log in "
                "with `hf auth login` if it is private."
            )
        case errors.RevisionNotFoundError():
            return f"The model {name!r} has no revision {revision!r}; pass a branch, tag or commit."
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return (
                f"The model {name!r} is not in the cache, and HF_HUB_OFFLINE turns the network "
                "off; unset it, or pass a directory."
            )
        case errors.LocalEntryNotFoundError() if error.__cause__:
            # The client tried the cache after a failed request, which is the real cause.
            return _describe_failure(error.__cause__, name, revision)
    return (
        f"Could not download the model {name!r} from {constants.ENDPOINT} "
        f"({type(error).__name__}: {str(error).strip():.300}); fix that cause, or pass a directory."
    )


def _download_snapshot(name: str, revision: str | None, **filters: Any) -> Path:
    _clamp_timeouts()
    # Given a commit, the client would otherwise request each missing file even in offline mode.
    is_offline = constants.HF_HUB_OFFLINE
    directory = huggingface_hub.snapshot_download(
        name, revision=revision, local_files_only=is_offline, tqdm_class=Delayed, **filters
    )
    return Path(directory)


def download_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Downloads the top-level files of the model `name` that match `patterns`, unless cached.

    Returns:
        The snapshot directory in the hub's cache.
    """
    try:
        return _download_snapshot(name, revision, allow_patterns=patterns, ignore_patterns="*/*")
    except errors.IncompleteSnapshotError as error:
        # Offline, the cache may lack files that match `patterns` and that no model needs.
        if Path(error.snapshot_path, "config.json").is_file():
            return Path(error.snapshot_path)
        raise InputError(
            f"The cache has no config.json of {name!r}; load it once online."
        ) from error
    except Exception as error:  # the hub client passes on its HTTP library's own errors
        raise InputError(_describe_failure(error, name, revision)) from error


def download_missing_files(
    name: str, snapshot_directory: Path, revision: str | None, is_required: Callable[[str], bool]
) -> None:
    """Downloads the required files of the model `name` that `snapshot_directory` lacks.

    `is_required` takes a path in the repository. If the cache has the repository's listing and
    all of those files, no request is made.

    Raises:
        InputError: The listing or a required file is neither cached nor available.
    """
    try:
        listing = huggingface_hub.get_cached_repo_tree(name, revision=snapshot_directory.name)
    except errors.CachedRepoTreeNotFoundError as error:
        raise InputError(
            f"The cache has no listing of the files of {name!r}; try again online."
        ) from error
    required = [file.path for file in listing if is_required(file.path)]
    if missing := [path for path in required if not (snapshot_directory / path).is_file()]:
        try:
            _download_snapshot(name, revision, allow_patterns=list(map(glob.escape, missing)))
        except Exception as error:  # the hub client passes on its HTTP library's own errors
            raise InputError(
                f"Could not download {', '.join(missing)} of {name!r} ({type(error).__name__}); "
                "try again online."
            ) from error
