"""A subspace that the user gives to a study."""

import os

from geoprobe.core.errors import notify
from geoprobe.core.subspace import Subspace, as_subspace
from geoprobe.models.model import Model
from geoprobe.results.migrations import matches_fingerprint
from geoprobe.results.storage.subspace_file import load_subspace
from geoprobe.studies.common.option_types import get_path
from geoprobe.studies.common.options import Option

SubspaceSource = Subspace | str | os.PathLike[str] | None
"""A subspace from elsewhere, or its file."""
SUBSPACE = Option("string", store=get_path)
"""The kind of option that takes a `SubspaceSource`."""


def check_subspace_file(given: SubspaceSource) -> None:
    """Raises `InputError` if `given` is a file that holds no subspace."""
    if path := get_path(given):
        load_subspace(path)


def load_given_subspace(
    given: SubspaceSource, model: Model, layers: list[int | None] | None, width: int
) -> Subspace | None:
    """Loads and checks the user's subspace, for states of this `width`; None if none is given.

    It warns if the subspace was found in another model, or outside `layers`. A None among `layers`
    is the final state, and `layers=None` skips that check.
    """
    if given is None:
        return None
    path = get_path(given)
    subspace = as_subspace(load_subspace(path) if path else given, width)
    origin = subspace.origin
    if origin is None:
        return subspace
    if origin.fingerprint and not matches_fingerprint(model.checkpoint, origin.fingerprint):
        notify(
            f"Warning: the given subspace was found in another model, {origin.model}; "
            f"the files of {model.name} differ."
        )
    if layers and origin.layer not in layers:
        scored_sites = (
            "the final state" if layers == [None] else f"layer {', '.join(map(str, layers))}"
        )
        notify(
            f"Warning: the given subspace is for the site {origin.site!r}, and is scored at "
            f"{scored_sites}."
        )
    return subspace
