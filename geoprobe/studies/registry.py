"""The one list of studies, which the command, loading, saving and comparing use.

Studies are listed by module name and imported on first use, so generic code imports none.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from geoprobe.studies.common.study import Study

STUDY_MODULES = {
    "trace": "geoprobe.studies.trace.study",
    "circuit": "geoprobe.studies.circuit.study",
    "contrast": "geoprobe.studies.contrast.study",
    "probe": "geoprobe.studies.probe.study",
    "erase": "geoprobe.studies.erase.study",
    "detect": "geoprobe.studies.detect.study",
}
"""For each study's name, the module that defines its `STUDY`."""


def get_study(name: str) -> "Study":
    """Returns the study `name`, which must be a key of `STUDY_MODULES`."""
    return importlib.import_module(STUDY_MODULES[name]).STUDY


def get_studies() -> list["Study"]:
    """Returns all studies."""
    return list(map(get_study, STUDY_MODULES))
