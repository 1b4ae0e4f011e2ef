"""Each quantity's one plain name, which every table and figure uses, and how numbers are shown."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from geoprobe.core.display import visible

_SUFFIXES = "", "_low", "_high"


class Column(NamedTuple):
    """How a table or a figure shows one field of a result's rows.

    Attributes:
        meaning: The legend's explanation. It starts with the paper's term if the label differs.
        unit: "share", "bits", "large" or "text"; a difference has "share gap" or "bits gap". A
            "divergence" is in bits, and shows its interval's ends, since a symmetric margin could
            reach below 0.
    """

    field: str
    label: str
    meaning: str
    unit: str = "bits"


_BIT_FIELDS = {
    "total": ("total", "bits about the concept in the states; shares of under 0.02 are not shown"),
    "subspace_info": ("held", "what the subspace says about the concept; higher is better"),
    "erasure": ("left", "(erasure) what all else still says about it; lower is better"),
    "encapsulation": ("missed", "(encapsulation) what the subspace lacks of it; lower is better"),
    "reconstructed": ("held + left", "best near the total"),
    "counterfactual_total": ("swapped total", "(counterfactual) the total once parts are swapped"),
    "word_info": ("word choice", "which word of a value comes; the scale for the next two"),
    "containment": ("extra", "(containment) word choice in the subspace; lower is better"),
    "stability": ("damage", "(stability) word choice that erasure loses; lower is better"),
    "spillover": ("spillover", "effect on words outside the concept; lower is better"),
    "spillover_anywhere": ("spillover anywhere", "the same, at positions of any kind"),
    "erased_kl": ("erased KL", "bits a token by which that erasure changes the predictions"),
    "log_odds": ("log odds", "how far a swap moves the choice to the source's answer, in nats"),
    "kl": ("KL", "bits between the source's own prediction and the swapped one"),
    "overall_whole": ("whole state", "its log odds at each layer's largest effect, averaged"),
    "overall": ("subspace", "the method's log odds at the same sites"),
}
_FRACTION_FIELDS = {
    "subspace_info_share": _BIT_FIELDS["subspace_info"],
    "erasure_share": _BIT_FIELDS["erasure"],
    "held_out_subspace_info_share": ("held, new words", "on lexemes kept out of a second fit"),
    "subspace_info_counterfactual_share": ("held", "as a share of the swapped total"),
    "erasure_counterfactual_share": ("left", "as a share of the swapped total"),
    "accuracy": ("accuracy", "the model picks the right form"),
    "erased_accuracy": ("erased accuracy", "the same after erasure; nearer chance is better"),
    "probe_accuracy": ("probe", "a new linear probe finds the value"),
    "erased_probe_accuracy": ("erased probe", "the same after erasure; best at the majority"),
    "majority_accuracy": ("majority", "always guessing the commonest value"),
    "interchange_accuracy": ("wins", "swaps after which the source's answer wins"),
    "top_token": ("top", "swaps after which the source's answer starts with the top token of all"),
    "cause": ("cause", "of the model's right answers, those that the swap turns"),
    "isolation": ("isolation", "of its right answers to the kept task, those that the swap leaves"),
    "overall_share": ("carried", "the subspace's share of the whole state's log odds"),
}
_UNBOUNDED_FIELDS = {
    "perplexity": ("perplexity", "on ordinary text"),
    "erased_perplexity": ("erased perplexity", "on ordinary text, erased after the opening"),
}
_PER_VALUE_FIELDS = {
    "do_turned_": ("turned to {}", "(do) right choices of another value that setting it turns"),
    "do_opposite_": ("{} wins", "under do, in all contexts of another value, wrong ones included"),
    "do_unambiguous_": ("{} wins, clear", "the same, on the unambiguous words alone"),
}


def get_column(field: str | Column) -> Column:
    """Returns the `Column` of a field that this module names, or `field` if it is a `Column`."""
    if isinstance(field, Column):
        return field
    for unit, names in (
        ("bits", _BIT_FIELDS),
        ("share", _FRACTION_FIELDS),
        ("large", _UNBOUNDED_FIELDS),
    ):
        if field in names:
            return Column(field, *names[field], unit)
    prefix = next(prefix for prefix in _PER_VALUE_FIELDS if field.startswith(prefix))
    label, meaning = _PER_VALUE_FIELDS[prefix]
    return Column(field, label.format(field.removeprefix(prefix)), meaning, "share")


def create_difference_column(base: Column) -> Column:
    """Returns the column of the differences of `base`, which rows hold as `FIELD_difference`."""
    unit = "share gap" if base.unit == "share" else "bits gap"
    return base._replace(field=f"{base.field}_difference", unit=unit)


def format_magnitude(number: float) -> str:
    """Formats a number that may have any size, such as a perplexity."""
    if number < 100:
        return f"{number:.1f}"
    return f"{number:,.0f}" if number < 1e7 else f"{number:.1e}"


def get_value_and_interval(row: Mapping[str, Any], field: str) -> list[Any]:
    """Returns `[field, field_low, field_high]` of `row`; the ends are None without an interval."""
    return [row[field + suffix] for suffix in _SUFFIXES]


def to_interval_fields(field: str, values: Sequence[Any]) -> dict[str, Any]:
    """Turns `values`, (value, low, high), into a dict of `field`, `field_low` and `field_high`."""
    return {field + suffix: value for suffix, value in zip(_SUFFIXES, values, strict=True)}


def format_cell(row: Mapping[str, Any], field: str, unit: str = "bits") -> tuple[str, str]:
    """Formats a field's value and its interval; ("-", "") if `row` lacks the field.

    `unit` picks the format, and is one of those of `Column`.
    """
    if field not in row:
        return "-", ""
    if unit == "text":
        return str(row[field]), ""
    value, low, high = get_value_and_interval(row, field)
    if low is None:
        return format_cell(to_interval_fields(field, [value] * 3), field, unit)[0], "(no interval)"
    margin = max(value - low, high - value)
    if unit == "share gap":
        return f"{100 * value:+.1f}", f"±{100 * margin:.1f}"
    if unit in ("bits", "bits gap"):
        return format(value, "z.3f" if unit == "bits" else "+.3f"), f"±{margin:.3f}"
    if unit == "divergence":
        return f"{value:z.3f}", f"({max(low, 0):z.3f}-{high:.3f})"
    if unit == "large":
        return format_magnitude(value), f"({format_magnitude(low)}-{format_magnitude(high)})"
    if value < 0 or round(100 * low) < 0:
        return f"{value:z.1%}", f"({low * 100:z.0f} to {high * 100:z.0f})"
    return f"{value:.1%}", f"({low * 100:z.0f}-{high * 100:.0f})"


def truncate_text(text: str, most: int = 24) -> str:
    """Cuts a text to `most` characters by putting "…" for its start. Shows control characters."""
    text = visible(text)
    return text if len(text) <= most else f"…{text[1 - most :]}"
