"""What all HTML pages share. Each page is one self-contained file."""

import functools
import json
from pathlib import Path
from typing import Any

import jinja2

from geoprobe.core.display import visible
from geoprobe.results.rendering.columns import format_cell
from geoprobe.results.rendering.tables import attach_legends


def _escape_control_characters(value: Any) -> Any:
    """Makes the control characters visible in every value that a template prints.

    A macro's output is HTML already, and is left as it is.
    """
    return visible(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


PAGE = Path(__file__).with_name("page.html")

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("geoprobe", "results"),
    autoescape=True,
    finalize=_escape_control_characters,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(attach_legends=attach_legends, format_cell=format_cell)
_TEMPLATES.filters["json"] = functools.partial(json.dumps, ensure_ascii=False)
_MACROS = _TEMPLATES.get_template("rendering/macros.html").module
_TEMPLATES.globals.update(
    {name: macro for name, macro in vars(_MACROS).items() if name.startswith("show_")}
)


@functools.cache
def _load_template(path: Path) -> jinja2.Template:
    return _TEMPLATES.from_string(path.read_text(encoding="utf-8"))


def render_page(template: Path, title: str, in_notebook: bool, **variables: Any) -> str:
    """Renders the file `template`, which is `PAGE` or extends it, as a page or for a notebook."""
    return _load_template(template).render(variables, title=title, in_notebook=in_notebook)


def format_example_lines(example: dict[str, Any], regions: int | None = None) -> list[str]:
    """Formats a pair's base and source, each with bars between regions and with its answer.

    `regions` limits them to the first so many regions, unless the example has its own `order`.
    """
    order = example.get("order", range(regions or len(example["base"])))
    lines = []
    for role in ("base", "source"):
        sentence = " | ".join(filter(None, (visible(example[role][r]).strip() for r in order)))
        lines.append(f"{sentence} → {visible(example[f'{role}_answer']).strip()}")
    return lines
