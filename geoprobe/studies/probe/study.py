"""The function `probe`, its command and its entry in the registry."""

from collections.abc import Sequence

from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.reading import Source
from geoprobe.data.tables.columns import Columns
from geoprobe.finders.causal import SPILLOVER_WEIGHT
from geoprobe.models.model import Model
from geoprobe.models.sampling import TOP_P
from geoprobe.studies.common.command import Command
from geoprobe.studies.common.given_subspace import SubspaceSource
from geoprobe.studies.common.option_types import BOOLEAN
from geoprobe.studies.common.options import flag
from geoprobe.studies.common.pairs.options import WORD_LIST_FLAGS
from geoprobe.studies.common.study import Study
from geoprobe.studies.probe.migrations import MIGRATIONS
from geoprobe.studies.probe.options import MAX_EXAMPLES, TOKENS, ProbeOptions, Text
from geoprobe.studies.probe.report import RunReport
from geoprobe.studies.probe.result import Run
from geoprobe.studies.probe.run import run_probe


class ProbeCommand(Command):
    """Find a concept's subspace by every method, then score it and steer through it.

    Examples:
      geoprobe probe --out runs/number
      geoprobe probe --concept words.tsv --text notes.txt --methods causal,leace
      geoprobe probe --examples linzen --subspace direction.npy
    """

    FLAGS = WORD_LIST_FLAGS | {"details": flag(False, BOOLEAN, "Print all tables.")}

    def format_result(self, result: Run) -> str:
        return result.details() if self.flags.details else str(result)


STUDY = Study(
    name="probe",
    summary="find, score and control concept subspaces",
    options_type=ProbeOptions,
    run=run_probe,
    result_type=Run,
    report_type=RunReport,
    command_type=ProbeCommand,
    migrations=MIGRATIONS,
)


@STUDY.document
def probe(
    model: Model,
    concept: Concept | None = None,
    examples: Source | None = None,
    *,
    test_examples: Source | None = None,
    text: Text | None = None,
    methods: Sequence[str] | None = None,
    subspace: SubspaceSource = None,
    rank: int | None = None,
    spillover_weight: float = SPILLOVER_WEIGHT,
    seed: int = 0,
    tokens: int = TOKENS,
    top_p: float = TOP_P,
    max_examples: int = MAX_EXAMPLES,
    cache: bool = True,
    layer: int | None = None,
    by: str | None = None,
    seeds: int = 1,
    ordinary_text: Text | None = None,
    columns: Columns | None = None,
    chat: bool = False,
    space: bool | None = None,
) -> Run:
    """Fits every method on one split of the contexts, and scores and steers on another."""
    return STUDY.call(**locals())
