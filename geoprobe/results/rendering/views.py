"""The tables, figures and report that every result and every comparison can export."""

import abc
from typing import TYPE_CHECKING, Any

from geoprobe.results.rendering import latex, spreadsheet
from geoprobe.results.rendering.tables import ReportTable

if TYPE_CHECKING:  # matplotlib is slow to load, and tables do not need it
    from matplotlib.figure import Figure

Images = dict[str, tuple[str, str]]
"""Each figure's description and `data:` URL, by the figure's name."""


class Exportable(abc.ABC):
    """A base class that exports tables, figures and the other files that are only for viewing.

    Such files are called views. They are saved with a result and never read back.
    """

    _CSV = "table.csv"

    @abc.abstractmethod
    def to_rows(self) -> list[dict[str, Any]]:
        """Flat rows, for `pandas.DataFrame`."""

    @abc.abstractmethod
    def figures(self) -> dict[str, "Figure"]:
        """The matplotlib figures by name, each as wide as a paper's column."""

    @abc.abstractmethod
    def _main_tables(self) -> list[ReportTable]: ...

    @abc.abstractmethod
    def _pages(self, images: Images) -> dict[str, str]:
        """The texts of the HTML report and of any further CSV files, by file name."""

    def to_csv(self) -> str:
        """`to_rows` as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
        return spreadsheet.render_rows(self.to_rows()).lstrip("\ufeff")

    def to_latex(self) -> str:
        """The main tables, each as a `tabular`, which needs the booktabs package."""
        return latex.render_tables(self._main_tables())

    def render_views(self) -> dict[str, bytes]:
        """The report, the tables and the figures, by their paths in a saved result."""
        from geoprobe.results.rendering import plotting

        figures = self.figures()
        figure_files = plotting.encode_figures(figures)
        texts = self._pages(plotting.create_data_urls(figures, figure_files))
        texts |= {"table.tex": self.to_latex(), self._CSV: f"\ufeff{self.to_csv()}"}
        encoded = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        return figure_files | encoded
