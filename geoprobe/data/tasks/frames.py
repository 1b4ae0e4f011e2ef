"""The frames of a template: sentences with variables in braces, which cut them into regions."""

import collections
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError
from geoprobe.data.spacing import space_after
from geoprobe.data.tasks.answers import members_of, spaced_answer
from geoprobe.data.tasks.task import Sentence

_PART = re.compile(r"(\{\{|\}\})|( ?)\{([^{}]*)\}|([{}])|(.)", re.DOTALL)
_MOST_NAMES = 3  # in the name of one region


class Slot(NamedTuple):
    """One region of a frame: fixed text, or a variable and the space before it."""

    text: str
    variable: str | None = None


Frame = Sequence[Slot]


def as_texts(found: Any, what: str) -> list[str]:
    """Checks that `found` is a text or a non-empty list of texts, and returns it as a list."""
    texts = [found] if isinstance(found, str) else found
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise InputError(f"{what} must be a list of texts, not {found!r:.40}.")
    return texts


def read_frame(template: str) -> list[Slot]:
    """Cuts a template sentence into slots: its variables, and the fixed texts between them.

    The first slot holds the text before all variables, even if that is empty.

    >>> [slot.variable or slot.text for slot in read_frame("{{The {noun} is ")]
    ['{The', 'noun', ' is']
    """
    slots = [Slot("")]
    for part in _PART.finditer(template.rstrip(" \t")):
        doubled, space, variable, lone, character = part.groups()
        if lone:
            raise InputError(
                f"{template!r:.80} has a {lone} without its partner; close the variable, or write "
                f"{lone * 2} for the brace itself."
            )
        if variable is not None:
            slots.append(Slot(space, variable))
        else:
            before = slots.pop().text if slots[-1].variable is None else ""
            slots.append(Slot(before + (character or doubled[0])))
    return slots


def variables_of(frames: Sequence[Frame]) -> list[str]:
    """The distinct variables of the frames, in the order of their first use."""
    used = (slot.variable for frame in frames for slot in frame)
    return [variable for variable in dict.fromkeys(used) if variable is not None]


def bundle(variable: str) -> str:
    """The key of a variable's random draw: its name up to and with the first dot, or all of it.

    So `verb.sg` and `verb.pl` share a key, and are drawn at the same index of their lists.
    """
    return variable[: variable.index(".") + 1] if "." in variable else variable


def check_bundles(options: Mapping[str, Sequence[str]]) -> None:
    """Refuses lists that are drawn together and differ in length."""
    for name, texts in options.items():
        first = next(other for other in options if bundle(other) == bundle(name))
        if len(texts) != len(options[first]):
            raise InputError(
                f"{first!r} and {name!r} are drawn together, so need lists of one length."
            )


def pick(texts: Sequence[str], uniform: float) -> str:
    """Picks one of the texts by `uniform`, a random number in [0, 1)."""
    return texts[int(uniform * len(texts))]


class Layout(NamedTuple):
    """A frame (a template sentence) rearranged to have one slot for each of the task's regions.

    `order` lists the regions as they follow in the text; it is empty if that is 0, 1, 2…
    """

    slots: Frame
    order: tuple[int, ...] = ()


def _roles(frame: Frame) -> list[Any]:
    """Gives each slot of a frame a key, which is equal for the same region in other frames.

    A variable's key is its name and how often it came before. A fixed text's key is "start", "end",
    or the variable that it follows.
    """
    roles: list[Any] = ["start"]
    for index, slot in enumerate(frame[1:], 1):
        if slot.variable is not None:
            roles.append((slot.variable, sum(s.variable == slot.variable for s in frame[:index])))
        else:
            roles.append("end" if index == len(frame) - 1 else ("after", roles[-1]))
    return roles


def lay_out(frames: Sequence[Frame]) -> list[Layout]:
    """Aligns the frames (template sentences), so that all have the same regions.

    Each variable is one region, wherever a frame has it, and a region that a frame lacks is empty.
    If no variable moves, the regions are simply the frames' first slots, second slots, and so on.
    """
    roles = [tuple(_roles(frame)) for frame in frames]
    places = {
        (role, index)
        for frame, frame_roles in zip(frames, roles, strict=True)
        for index, role in enumerate(frame_roles)
        if frame[index].variable is not None
    }
    if len(places) == len(dict(places)):
        width = max(map(len, frames))
        return [Layout([*frame, *[Slot("")] * (width - len(frame))]) for frame in frames]
    *usual, last = statistics.mode(roles)
    others = [role for frame_roles in roles for role in frame_roles if role != last]
    regions = [*dict.fromkeys(usual + others), last]
    layouts = []
    for frame, frame_roles in zip(frames, roles, strict=True):
        slots = dict(zip(frame_roles, frame, strict=True))
        lacking = [role for role in regions if role not in frame_roles]
        order = tuple(map(regions.index, [frame_roles[0], *lacking, *frame_roles[1:]]))
        layouts.append(Layout([slots.get(role, Slot("")) for role in regions], order))
    return layouts


def fill(layout: Layout, texts: Mapping[str, str], answer: str, space: bool | None) -> Sentence:
    """Builds a sentence by putting `texts` into the layout's variables.

    An empty text also drops the space before its variable. With `space` True the answer gets a
    leading space, with False it stays as written, and with None the sentence and the answer decide,
    as in a table.
    """
    spans = []
    for text, variable in layout.slots:
        if variable is None:
            spans.append(text)
        else:
            spans.append(text + texts[variable] if texts[variable] else "")
    sentence = Sentence(tuple(spans), "", answer, order=layout.order)
    if space is False or not answer.strip():
        return sentence
    space = space or space_after(sentence.text, str(members_of(answer)[0]))
    return sentence._replace(answer=spaced_answer(answer, space))


def _region_name(slots: Sequence[Slot], earlier: Sequence[str]) -> str:
    """Names a region by what its `slots`, one from each template sentence, hold: commonest first.

    A region that is empty, or that holds many different fixed texts, is named by where it stands.
    `earlier` has the names of the regions before it.
    """
    held = (variable or text.strip() for text, variable in slots)
    names = [name for name, _ in collections.Counter(held).most_common() if name]
    if len(names) <= _MOST_NAMES or any(slot.variable for slot in slots):
        return " or ".join(names) or ("-" if earlier else "opening")
    return f"words after {earlier[-1]}" if earlier else "start"


def check_lengths(frames: Sequence[Frame]) -> None:
    """Refuses template sentences that differ in their number of slots (variables and texts)."""
    lengths = {len(frame) for frame in frames}
    if len(lengths) > 1:
        raise InputError(
            f"its templates have from {min(lengths)} to {max(lengths)} regions; give all the same "
            "number of variables and of texts between them."
        )


def region_names(layouts: Sequence[Layout]) -> list[str]:
    """A name for each region, which fits that region in every frame."""
    names: list[str] = []
    for slots in zip(*(layout.slots for layout in layouts), strict=True):
        names.append(_region_name(slots, names))
    return names


def regions_of(layouts: Sequence[Layout], variables: Collection[str]) -> list[int]:
    """The sorted indices of the regions that one of the variables fills in any of the layouts."""
    numbered = (each for layout in layouts for each in enumerate(layout.slots))
    return sorted({region for region, slot in numbered if slot.variable in variables})


def answer_spacing(entry: Mapping[str, Any]) -> bool | None:
    """Whether the template puts a space before its answers; None if it does not say."""
    space = entry.get("result_prepend_space")
    if space not in (True, False, None):
        raise InputError(
            f"'result_prepend_space' must be true or false, without quotes, not {space!r:.40}."
        )
    return None if space is None else bool(space)
