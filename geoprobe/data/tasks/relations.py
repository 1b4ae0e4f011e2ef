"""Converts published files of facts to templates with samples.

They are the relations of Hernandez et al. 2024, and RAVEL's entities (Huang et al. 2024).
"""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables.jsonfiles import read_json
from geoprobe.data.tables.unused import check_unused_keys
from geoprobe.data.tasks.frames import as_texts

_RAVEL = re.compile(
    r"(ravel_(\w+?))_(?:attribute_to_prompts|entity_attributes|entity_to_split)(\.json(?:\.gz)?)"
)
_OTHER_PROMPTS = {
    "Gender": r" for\Z",  # his or her
    "Timezone": "UTC",  # an offset
    "Size": "meter",  # the unit in full
    "Category": r"%s is (a type of )?(animal|plant|non-living thing):\Z",  # yes or no
    "Texture": r'"soft": "\Z',  # yes or no
    "Duty": r"(include|responsible for)\Z",  # a gerund
}
"""By attribute, RAVEL's prompts that call for something else than the table's answer."""
_NOT_CALLED_FOR = {"Definition": r"(?:\A|(?<=,)) *to ", "Pronunciation": "/"}
"""By attribute, the part of an answer that the prompts say themselves, or leave out."""


def _templates(prompts: Any, gap: str, variable: str, what: str) -> list[str]:
    """Turns prompts into templates: each `gap` becomes `{variable}`; other braces are escaped."""
    return [
        f"{{{variable}}}".join(re.sub("[{}]", r"\g<0>\g<0>", part) for part in prompt.split(gap))
        for prompt in as_texts(prompts, what)
    ]


def relation_entry(content: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Converts a relation file of Hernandez et al. to an entry of a template file, with samples."""
    templates = _templates(content["prompt_templates"], "{}", "subject", f"{where}: the prompts")
    check_unused_keys(where, content, ["prompt_templates", "samples"])
    return {"templates": templates, "samples": content["samples"], "answer": "object"}


def ravel_entry(
    path: Path, choose: Callable[[Collection[str]], str]
) -> dict[str, dict[str, Any]] | None:
    """Reads RAVEL's files on one kind of entity as `{attribute: template}`.

    `choose` picks the attribute. Returns None if `path` is not named like one of those files.
    """
    found = _RAVEL.fullmatch(path.name)
    if not found:
        return None
    start, entity, suffix = found.groups()
    prompts, samples = (
        path.with_name(f"{start}_{part}{suffix}")
        for part in ("attribute_to_prompts", "entity_attributes")
    )
    for needed in (prompts, samples):
        if not needed.exists():
            raise InputError(
                f"{path} is one of RAVEL's files, and needs {needed.name} beside it. To use a "
                "prompt of your own, write a template that has the attributes as its 'samples'."
            )
    by_attribute, by_entity = read_json(prompts)[0], read_json(samples)[0]
    if not (isinstance(by_attribute, Mapping) and isinstance(by_entity, Mapping)):
        raise InputError(f"{prompts} and {samples.name} must each hold one JSON object.")
    attribute = choose(by_attribute)
    texts = as_texts(by_attribute[attribute], f"{prompts}: {attribute!r}")
    kept = [text for text in texts if not re.search(_OTHER_PROMPTS.get(attribute, "(?!)"), text)]
    if len(kept) < len(texts):
        notify(
            f"{prompts}: left out {len(texts) - len(kept)} of the {len(texts)} prompts for "
            f"{attribute!r}, which call for another kind of answer than the table has."
        )
    if spare := _NOT_CALLED_FOR.get(attribute):
        by_entity = {
            name: {**attributes, attribute: re.sub(spare, "", str(attributes.get(attribute) or ""))}
            for name, attributes in by_entity.items()
            if isinstance(attributes, Mapping)
        }
    templates = _templates(
        kept, "%s", entity, f"{prompts}: the prompts that call for {attribute!r}"
    )
    entry = {"templates": templates, "samples": by_entity, "answer": attribute, "separator": ","}
    return {attribute: entry}
