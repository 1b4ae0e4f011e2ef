"""Loads the user's sets of labelled texts into one list, and splits it."""

from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.labelled.loading import load_labelled, load_sets, values_of, with_same_labels
from geoprobe.data.labelled.splitting import LabelledSplits, split_labelled_sets
from geoprobe.studies.detect.options import DetectOptions


def load_dataset(options: DetectOptions) -> tuple[LabelledSplits, dict[str, Any]]:
    """Returns the checked and split texts, and the settings that record their source and form."""
    columns, has_test_set = options.columns or {}, options.test_rows is not None
    test_sets = [load_labelled(options.test_rows, "test_rows", columns)] if has_test_set else []
    main, *scored_sets = with_same_labels(
        [
            load_labelled(options.rows, "rows", columns),
            *test_sets,
            *load_sets(options.transfer, columns),
        ]
    )
    values = values_of(main.rows)
    for scored in scored_sets:
        if unknown := [value for value in values_of(scored.rows) if value not in values]:
            raise InputError(
                f"{scored.name} has the label {unknown[0]!r:.40}, and the rows to fit on only "
                f"{', '.join(values):.200}; give all sets the same labels."
            )
    test_set = scored_sets.pop(0) if has_test_set else None
    settings = {
        "rows": {"name": main.name, "source": main.source},
        "test_rows": {"name": test_set.name, "source": test_set.source} if test_set else None,
        "transfer": [{"name": each.name, "source": each.source} for each in scored_sets],
        "columns": columns,
        "text_columns": main.text_columns,
        "chat_form": chat_form.to_json() if (chat_form := main.chat_form) else None,
    }
    max_count, seed = options.max_examples, options.seed
    return split_labelled_sets(main, test_set, scored_sets, values, max_count, seed), settings
