"""The bundled task `names`, after the indirect object identification of Wang et al. 2023.

*When Jack and Emma went to the park, Jack gave a ball to* calls for *Emma*. The source repeats
*Emma* instead, and calls for *Jack*. The words are model-written; each is one token to GPT-2.
"""

import numpy as np

from geoprobe.data.tasks.task import Sentence, Task, paired_task
from geoprobe.data.tasks.templates import in_both_directions

_NAMES = """Adam Alan Brian Daniel David Eric Frank George Henry Jack James John Kevin Mark Martin
Michael Paul Peter Richard Robert Simon Steve Tom Victor Alice Amy Anna Carol Claire Emily Emma
Helen Jane Julia Karen Kate Laura Linda Lisa Lucy Maria Mary Nancy Rachel Rose Ruth Sarah Susan"""
_PLACES = "park office school market station garden beach library"
_GIFTS = "ball book ring drink letter key ticket snack"
_REGIONS = ("first name", "second name", "place", "repeated name", "gift", "last word")


def _draw(random: np.random.Generator) -> list[Sentence]:
    first, second = random.choice(_NAMES.split(), 2, replace=False).tolist()
    place, gift = (random.choice(words.split()) for words in (_PLACES, _GIFTS))
    start = f"When {first}", f" and {second}", f" went to the {place},"
    return [
        Sentence((*start, f" {giver}", f" gave a {gift}", " to"), "", f" {receiver}")
        for giver, receiver in ((first, second), (second, first))
    ]


def draw_names(count: int, seed: int) -> Task:
    """Draws the bundled task `names`: `count` pairs, each used in both directions."""
    rows = in_both_directions("names", _draw, count, seed)
    return paired_task("names", rows, _REGIONS, carriers=[_REGIONS.index("repeated name")])
