"""The options of `trace`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.tables.cells import listed
from geoprobe.data.tasks.task import Task
from geoprobe.finders.table import GIVEN, without
from geoprobe.models.model import Model
from geoprobe.studies.common import option_types
from geoprobe.studies.common.given_subspace import SUBSPACE, SubspaceSource, check_subspace_file
from geoprobe.studies.common.options import Flags, FlagValues, NotRepeatableError, Option, option
from geoprobe.studies.common.pairs.options import TASK, PairOptions, declare_task_option, open_task
from geoprobe.studies.trace.result import REGION_SEPARATOR, Trace
from geoprobe.studies.trace.sites import WHOLE

METHODS = (WHOLE, *without("head"))
_METHOD_LIST = option_types.create_methods_type(METHODS)


def _repeat_regions(trace: Trace, name: str) -> FlagValues:
    """Lists the regions by index, since a name may hold a comma."""
    members = [trace.settings["joined"].get(str(index), [index]) for index in trace.settings[name]]
    return {name: [REGION_SEPARATOR.join(map(str, indices)) for indices in members]}


def _repeat_methods(trace: Trace, name: str) -> FlagValues:
    if GIVEN in trace.settings[name] and not trace.settings["subspace"]:
        raise NotRepeatableError
    return {name: [method for method in trace.settings[name] if method != GIVEN]}


def _open_kept_task(source: str, flags: Flags) -> Task:
    return open_task(source, Flags(**vars(flags) | {"name": flags.keep_name}))


def _repeat_kept_task(trace: Trace, name: str) -> FlagValues:
    if not trace.settings[name]:
        return {}
    if not (flags := trace.settings[name]["flags"]):
        raise NotRepeatableError
    return {name: flags["task"], "keep_name": flags.get("name")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceOptions(PairOptions):
    """The arguments of `trace`."""

    task: Task = declare_task_option("number")
    layers: list[int] | None = option(
        None, option_types.LAYERS, "The blocks to trace, from 0, as in 0,4-7; by default all."
    )
    regions: list[Any] | None = option(
        None,
        Option("list", check=lambda value, name: listed(value), repeat=_repeat_regions),
        "By index or name; by default all. subject+verb swaps two together.",
    )
    methods: list[str] | None = option(
        None,
        _METHOD_LIST,
        f"To run at every site; by default whole and pattern. Some of {', '.join(METHODS)}.",
        repeat=_repeat_methods,
    )
    compare: list[str] | None = option(
        None,
        _METHOD_LIST,
        "For the best sites only; by default the baselines, or none with methods.",
    )
    subspace: SubspaceSource = option(
        None, SUBSPACE, 'A subspace or its file, scored as "given". The verdict then judges it.'
    )
    rank: int | None = option(
        None,
        option_types.COUNT,
        "By default the number of values minus one; with many or none, it is searched.",
    )
    tokens: str = option(
        "last",
        option_types.create_choice_type(("last", "all")),
        'Swap a region\'s "last" token, or "all" where their counts agree.',
    )
    window: int = option(1, option_types.COUNT, "Swap this many layers, from each cell's own up.")
    keep: Task | None = option(
        None,
        TASK,
        "A task whose answers should stay. Rows gain `cause` and `isolation`.",
        parse=_open_kept_task,
        repeat=_repeat_kept_task,
    )
    information: bool = option(
        True, option_types.BOOLEAN, "Compute the paper's scores, which take most of the time."
    )
    preview: Callable[[str], Any] | None = option(
        None,
        Option(None, store=None),
        "A callback, such as `print`. It gets the verdict and the map as text, before the "
        "information scores and the compared methods run.",
    )

    def check_inputs(self) -> None:
        check_subspace_file(self.subspace)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.methods == [] and not self.compare and self.subspace is None:
            raise InputError("There is nothing to score; name a method or pass a subspace.")

    def resolve_layers(self, model: Model) -> list[int]:
        """Returns the indices of the layers to trace in `model`, sorted and distinct."""
        return model.check_layers(range(model.layers) if self.layers is None else self.layers)
