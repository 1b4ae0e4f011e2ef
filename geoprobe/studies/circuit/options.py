"""The options of `circuit`."""

import dataclasses
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.data.tasks.task import Task
from geoprobe.studies.circuit.result import Circuit
from geoprobe.studies.common.given_subspace import SUBSPACE, SubspaceSource, check_subspace_file
from geoprobe.studies.common.option_types import BOOLEAN, NON_NEGATIVE_COUNT, create_choice_type
from geoprobe.studies.common.options import Flags, FlagValues, NotRepeatableError, Option, option
from geoprobe.studies.common.pairs.options import PairOptions, declare_task_option


def _check_exact(exact: Any, name: str) -> int | str:
    if isinstance(exact, str) and exact == "all":
        return exact
    if isinstance(exact, bool) or not isinstance(exact, int | np.integer) or exact < 0:
        raise InputError(f'{name} must be an integer of at least 0, or "all", not {exact!r:.40}.')
    return int(exact)


def _parse_exact(text: str, flags: Flags) -> int | str:
    return int(text) if text.isdecimal() else text


def _check_site(site: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(site, list | tuple) or len(site) != 2 or site[0] is None:
        raise InputError(
            f"{name} must be a layer and a region, such as (8, 'subject'), not {site!r:.40}."
        )
    return tuple(site)


def _parse_site(items: list[str], flags: Flags) -> tuple[int, str]:
    if len(items) != 2 or not items[0].isdecimal():
        raise InputError(
            f"--site takes a layer and a region, such as 8,subject, not {','.join(items)!r}."
        )
    return int(items[0]), items[1]


def _repeat_site(circuit: Circuit, name: str) -> FlagValues:
    if not circuit.site:
        return {}
    if not circuit.settings["subspace"] and not circuit.settings.get("trace"):
        raise NotRepeatableError
    index = circuit.site["region"]
    # A name may hold a comma, so the index stands for it, unless that is another region's name.
    region = circuit.regions[index] if str(index) in circuit.regions else index
    return {name: [circuit.site["layer"], region]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CircuitOptions(PairOptions):
    """The arguments of `circuit`."""

    task: Task = declare_task_option("names")
    subspace: SubspaceSource = option(
        None, SUBSPACE, "A subspace or its file, such as a trace's. Rows gain `writes` and `reads`."
    )
    site: tuple[int, int | str] | None = option(
        None,
        Option("list", check=_check_site, parse=_parse_site, store=None, repeat=_repeat_site),
        "The subspace's layer and region; by default where it was found, or a trace's best site.",
    )
    exact: int | str = option(
        24,
        Option("string", check=_check_exact, parse=_parse_exact),
        'How many components to measure, or "all". More are if the last are still large.',
    )
    curve: bool = option(True, BOOLEAN, "Measure the top sets, patched alone and kept alone.")
    direction: str = option(
        "into-base",
        create_choice_type(("into-base", "into-source")),
        '"into-base" gives the base the source\'s outputs, and "into-source" the reverse.',
    )
    heads: int = option(6, NON_NEGATIVE_COUNT, "How many of the largest heads to describe.")

    def check_inputs(self) -> None:
        check_subspace_file(self.subspace)
