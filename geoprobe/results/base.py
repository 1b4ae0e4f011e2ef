"""The base class of all results, which print, export, save and load."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar, Self

from geoprobe.core.errors import InputError
from geoprobe.results.migrations import add_recovery_notes
from geoprobe.results.record import Record
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable
from geoprobe.results.rendering.views import Exportable, Images
from geoprobe.results.storage.directories import DirectoryPath, resolve_result_path, write_directory
from geoprobe.results.storage.envelope import read_fields, write_record
from geoprobe.results.storage.ownership import list_formats
from geoprobe.results.storage.rescue import save_copy_on_failure
from geoprobe.studies import registry


class Result(Record, Exportable):
    """The base class of all results. A subclass adds its fields, `FORMAT` and `to_rows`.

    Attributes:
        STUDY_NAME: The study's key in the registry, through which the result finds its report.
    """

    STUDY_NAME: ClassVar[str]

    def create_report(self) -> Report[Any]:
        """Returns the object that presents this result."""
        return registry.get_study(self.STUDY_NAME).report_type(self)

    def figures(self) -> dict[str, Any]:
        return self.create_report().draw_figures()

    def _main_tables(self) -> list[ReportTable]:
        return self.create_report().build_tables()

    def _pages(self, images: Images) -> dict[str, str]:
        report = self.create_report()
        command = registry.get_study(self.STUDY_NAME).format_command(self)
        page = report.render_html(images, command, in_notebook=False)
        return {"report.html": page, **report.render_extra_files()}

    def __repr__(self) -> str:
        return self.create_report().render_text()

    def _repr_html_(self) -> str:
        return self.create_report().render_html({}, None, in_notebook=True)

    def save(self, folder: DirectoryPath, *, overwrite: bool = False) -> None:
        """Writes the numbers, the subspaces, the report and the figures atomically.

        With `overwrite` it replaces an earlier result of its kind. If the save fails, the result
        is kept elsewhere, and a note on the error says where.
        """

        def write(staged: Path) -> None:
            write_record(self, staged, self.render_views())

        with save_copy_on_failure(self):
            write_directory(folder, self.FORMAT.name, write, overwrite)

    @classmethod
    def load(cls, directory: DirectoryPath) -> Self:
        """Opens a saved result of this kind, from any release."""
        path = resolve_result_path(directory)
        try:
            stored = read_fields(cls, path, registry.get_study(cls.STUDY_NAME).migrations)
        except InputError as error:
            add_recovery_notes(error, path)
            raise
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in stored.items() if name in names})


def load_result(directory: DirectoryPath) -> Result:
    """Opens a saved result of any kind. It needs no model."""
    path, file_names = resolve_result_path(directory), [each.file for each in list_formats()]
    result_types = {s.result_type.FORMAT.file: s.result_type for s in registry.get_studies()}
    for file_name in reversed(file_names):
        if (path / file_name).exists():
            return result_types[file_name].load(directory)
    files = " or ".join(file_names)
    error = InputError(f"{directory} is no whole saved result: it has no {files}.")
    add_recovery_notes(error, path)
    raise error
