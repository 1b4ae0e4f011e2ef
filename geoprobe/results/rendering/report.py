"""The base class of a study's report: its result as text, tables, figures and a page."""

import abc
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.record import Record
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.tables import ReportTable
from geoprobe.results.rendering.templates import PAGE, render_page
from geoprobe.results.rendering.views import Images


class Report[ResultType: Record](abc.ABC):
    """Presents one result, alone and in a comparison.

    A `report.html` beside the subclass's module extends `rendering/page.html`, and gets `report`,
    `result` and `images`. Without one, the page shows the figures and the tables.
    """

    HAS_VERDICT: ClassVar[bool] = True

    def __init__(self, result: ResultType) -> None:
        self.result = result

    @abc.abstractmethod
    def format_title(self) -> str:
        """Returns the page's title."""

    @abc.abstractmethod
    def format_answer(self) -> str:
        """Returns the finding in a few sentences."""

    @abc.abstractmethod
    def format_heading(self) -> str:
        """Returns a sentence or two on the model and the data."""

    @abc.abstractmethod
    def build_tables(self) -> list[ReportTable]:
        """Returns the main tables, which `to_latex` also exports."""

    @abc.abstractmethod
    def draw_figures(self) -> dict[str, Any]:
        """Returns the matplotlib figures by name."""

    @abc.abstractmethod
    def list_compared_methods(self) -> list[str]:
        """Returns the methods on which the result can be compared, first the verdict's."""

    @abc.abstractmethod
    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        """Returns what a comparison uses of one method."""

    @classmethod
    @abc.abstractmethod
    def draw_comparison(
        cls, results: Mapping[str, ResultType], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        """Draws a comparison's figure from the results and their entries, both by name."""

    def get_notes(self) -> list[str]:
        """Returns the notes to show."""
        return self.result.notes

    def render_extra_files(self) -> dict[str, str]:
        """Returns the texts of further files to save beside the report, by file name."""
        return {}

    def render_text_body(self) -> list[str]:
        """Returns the printed paragraphs between the heading and the notes."""
        return terminal.render_tables(self.build_tables())

    def render_text_header(self) -> list[str]:
        """Returns the first printed paragraphs: the verdict, the answer and the heading."""
        answer, heading = self.format_answer(), terminal.wrap_paragraph(self.format_heading())
        if self.HAS_VERDICT:
            return [terminal.format_verdict(self.result.verdict, answer), heading]
        return [terminal.wrap_paragraph(answer), heading]

    def render_text(self) -> str:
        """Returns the text that `print` shows."""
        notes = terminal.format_bullets(self.get_notes())
        paragraphs = [*self.render_text_header(), *self.render_text_body(), notes]
        return "\n\n".join(filter(None, paragraphs))

    def render_html(self, images: Images, command: str | None, in_notebook: bool) -> str:
        """Returns the page. `command` repeats the study, if flags can express it."""
        template = Path(inspect.getfile(type(self))).with_name("report.html")
        return render_page(
            template if template.exists() else PAGE,
            self.format_title(),
            in_notebook,
            report=self,
            result=self.result,
            images=images,
            command=command,
        )
