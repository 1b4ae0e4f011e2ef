"""Converts traces of earlier formats."""

from geoprobe.results.migrations import Migrations
from geoprobe.results.storage.format import Fields
from geoprobe.studies.trace.sites import WHOLE, choose_sites


def _add_ranks(content: Fields) -> None:
    """Format 1 measured no rank curves."""
    content["ranks"] = []


def _add_sites(content: Fields) -> None:
    """Adds the `sites` and the `main_method` on which the verdict of format 2 rests.

    It took its sites and its accuracy from the test pairs, and judged `pattern` even beside a given
    subspace.
    """
    settings = content["settings"]
    whole = [cell for cell in content["cells"] if cell["method"] == WHOLE]
    content["sites"] = choose_sites(whole).encode()
    content["accuracy"]["pairs"] = settings["pairs"]["test"]
    mapped_methods = [name for name in settings["methods"] if name != WHOLE]
    methods = mapped_methods or [name for name in settings["compare"] if name != WHOLE]
    content["main_method"] = "pattern" if "pattern" in methods else next(iter(methods), None)


def _fill_settings(content: Fields) -> None:
    """Fills in the settings that formats 1 and 2 lack, also where a release resaved them as 3."""
    settings = content["settings"]
    defaults: Fields = dict(keep=None, joined={}, tokens="last", window=1, only_correct=False)
    settings |= defaults | settings
    for task in filter(None, (settings["task"], settings["test_task"], settings["keep"])):
        task.setdefault("about", "")
        task.setdefault("digest", None)


MIGRATIONS: Migrations = {1: _add_ranks, 2: _add_sites, 3: _fill_settings}
