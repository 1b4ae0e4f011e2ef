"""Tasks with no concept behind them, which a trace's verdict must not support.

The words are model-written. Each kind takes a generator, with which it makes one task's arbitrary
choices, and gives the function that draws a pair. Each has six or more words for a value.
"""

from collections.abc import Callable, Sequence

import numpy as np

import geoprobe as gp
from geoprobe.data.tasks.task import Sentence, Task, paired_task
from geoprobe.data.tasks.templates import in_both_directions

Draw = Callable[[np.random.Generator], list[Sentence]]

_THINGS = """apple banana bottle bridge camera candle carpet castle chair cloud desk engine forest
garden guitar hammer horse island jacket ladder lamp lemon letter mirror monkey needle ocean pencil
piano pillow planet rabbit river rocket shirt spider statue table ticket tiger tower truck wagon
wallet whale window wolf zebra"""
_PEOPLE = """baker painter lawyer driver nurse singer writer dancer soldier student banker judge
coach editor artist tourist worker player owner farmer pilot doctor teacher guard"""
_ADJECTIVES = "old big small new good nice great little fine red blue dark long short hot cold"
_TIMES = "today,there,again,at noon,outside,last week,in town,once,twice,yesterday,at home,early"
_PLACES = "near the bridge,behind the garden,beside the truck,from the school,in the store"
_VALUES = ("zib", "zob")
_VERBS = (" is", " are")


def _some(random: np.random.Generator, words: str, sizes: Sequence[int]) -> list[str]:
    return random.choice(words.split(), random.choice(sizes), replace=False).tolist()


def _copying(halves: Sequence[Sequence[str]], values: Sequence[str], adjectives: bool) -> Draw:
    def draw(random: np.random.Generator) -> list[Sentence]:
        time, pair = random.choice(_TIMES.split(",")), []
        for words, value in zip(halves, values, strict=True):
            word = f" {random.choice(words)}"
            cue = f" {random.choice(_ADJECTIVES.split())}" * adjectives + word
            pair.append(Sentence(("They saw the", cue, f" {time}", " and then the"), value, word))
        return pair

    return draw


def _agreement(halves: Sequence[Sequence[str]], flips: float = 0.0) -> Draw:
    def draw(random: np.random.Generator) -> list[Sentence]:
        start = f"The {random.choice(_ADJECTIVES.split())}"
        place, order = random.choice(_PLACES.split(",")), -1 if random.random() < flips else 1
        return [
            Sentence((start, f" {random.choice(words)}", f" {place}"), value, verb)
            for words, value, verb in zip(halves[::order], _VALUES, _VERBS, strict=True)
        ]

    return draw


def _halves(random: np.random.Generator) -> Draw:
    """Half of some singular nouns take "is", and the others "are"."""
    words = _some(random, _THINGS, (12, 16, 32))
    return _agreement([words[::2], words[1::2]])


def _shuffled(random: np.random.Generator) -> Draw:
    """Singular and plural nouns, of which every second lexeme has its values exchanged."""
    forms = [
        (word, f"{word}s")[:: (-1) ** i]
        for i, word in enumerate(_some(random, _PEOPLE, (6, 12, 24)))
    ]
    return _agreement(list(zip(*forms, strict=True)))


def _coin_flips(random: np.random.Generator) -> Draw:
    """A coin decides in each pair whether the singular or the plural takes "is"."""
    words = _some(random, _PEOPLE, (6, 12, 24))
    return _agreement([words, [f"{word}s" for word in words]], flips=0.5)


def _copied_halves(random: np.random.Generator) -> Draw:
    """The answer repeats the noun, and each half of the nouns is a value."""
    words = _some(random, _THINGS, (12, 16, 48))
    return _copying([words[::2], words[1::2]], _VALUES, False)


def _copied_open(random: np.random.Generator) -> Draw:
    """The answer repeats the noun, and there are no values."""
    words = _some(random, _THINGS, (12, 16, 48))
    return _copying([words[::2], words[1::2]], ("", ""), True)


def _remembered(random: np.random.Generator) -> Draw:
    """The answer is a city's country, and each half of the countries is a value."""
    cities = list(dict.fromkeys(pair.base for pair in gp.load_task("facts").pairs))
    first = random.permutation(sorted({city.answer for city in cities}))[::2]
    halves = [[city for city in cities if (city.answer in first) == is_in] for is_in in (0, 1)]
    return lambda random: [
        half[random.integers(len(half))]._replace(value=value)
        for half, value in zip(halves, _VALUES, strict=True)
    ]


KINDS = {
    "arbitrary halves": _halves,
    "shuffled values": _shuffled,
    "coin flips": _coin_flips,
    "copied halves": _copied_halves,
    "copied, open answers": _copied_open,
    "remembered halves": _remembered,
}


def made_up(kind: str, number: int, pairs: int) -> Task:
    """That kind's task of this number, with each pair in both directions."""
    draw = KINDS[kind](np.random.default_rng([list(KINDS).index(kind), number]))
    return paired_task(kind, in_both_directions(kind, draw, pairs, number))
