"""A behaviour is shown by contrasts: one prompt each, with a reply for every value."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.data.messages import Messages, plain_text
from geoprobe.data.splits import (
    LEFT_OUT,
    TEST,
    TRAIN,
    VALIDATION,
    LinkGraph,
    RowLinks,
    assign_ordered_splits,
    split_rows,
    text_key,
)

Asked = str | Messages
"""A prompt: plain text, or the turns of a chat."""

MIN_GROUPS = 4
_TEST_FRACTION, _VALIDATION_FRACTION = 0.3, 0.2
_MAX_VALIDATION_GROUPS = 100  # every method and layer runs on them


def words_in(prompt: Asked) -> str:
    """The text of a prompt; for a chat, its turns' contents without their roles."""
    return prompt if isinstance(prompt, str) else plain_text(prompt)


class ContrastRow(NamedTuple):
    """One contrast: a prompt, with either a reply or a cued prompt for each value.

    Attributes:
        prompt: "" for statements, which start a text.
        cued: The prompt with each value's persona in it. The model then writes the replies.
        group: Rows of one group stay on one side of the split. A contrast of statements from
            several groups lists them all, one a line.
    """

    prompt: Asked
    replies: tuple[str, ...] = ()
    cued: tuple[Asked, ...] = ()
    group: str = ""

    def build_links(self) -> RowLinks:
        """Returns the row's links: its groups, and its prompt or else its statements."""
        prompt = words_in(self.prompt).strip()
        return RowLinks([prompt] if prompt else self.replies, groups=self.group.splitlines())


@dataclasses.dataclass(frozen=True)
class Behaviour:
    """The contrasts that show one behaviour, such as refusal, and the names of its values.

    `source` is the file or bundled name that a command can read again; None for rows in memory.
    """

    name: str
    values: tuple[str, ...]
    rows: list[ContrastRow]
    source: str | None = None


class Split(NamedTuple):
    """One part of a split: its contrasts, and the number of each one's group.

    Confidence intervals treat each group as one independent unit.
    """

    rows: list[ContrastRow]
    groups: np.ndarray


def split(rows: Sequence[ContrastRow], seed: int, max_count: int) -> tuple[Split, Split, Split]:
    """Splits at most `max_count` contrasts into training, validation and test splits.

    Linked rows stay together, and the order of `rows` does not matter.
    """

    def compute_sort_key(row: ContrastRow) -> tuple[str, str]:
        return text_key(f"{seed} ", *row.build_links().list_exact_keys()), repr(row)

    def assign_splits(graph: LinkGraph) -> np.ndarray:
        group_count = graph.group_ids[:max_count].max() + 1
        if group_count < MIN_GROUPS:
            raise InputError(
                f"The contrasts have only {group_count} different prompts or groups, and no test "
                f"prompt may be a training prompt; give at least {MIN_GROUPS}, and 40 for a clear "
                "verdict."
            )
        test_count = round(_TEST_FRACTION * group_count)
        validation_count = min(round(_VALIDATION_FRACTION * group_count), _MAX_VALIDATION_GROUPS)
        split_ids = assign_ordered_splits(graph.group_ids, test_count, validation_count)
        split_ids[max_count:] = LEFT_OUT
        return split_ids

    ordered = sorted(rows, key=compute_sort_key)
    if len(rows) > max_count:
        notify(
            f"Using {max_count:,} of {len(rows):,} contrasts, at random; --max-examples sets that."
        )
    links = [row.build_links() for row in ordered]
    split_ids, group_ids = split_rows(links, assign_splits, "contrasts")

    def select_split(split_id: int) -> Split:
        indices = np.flatnonzero(split_ids == split_id)
        if not len(indices):
            raise InputError(
                "No contrast remains for training or validation, since the groups share "
                "near-duplicates; put each prompt and its near-duplicates in one group."
            )
        return Split([ordered[index] for index in indices], group_ids[indices])

    return select_split(TRAIN), select_split(VALIDATION), select_split(TEST)
