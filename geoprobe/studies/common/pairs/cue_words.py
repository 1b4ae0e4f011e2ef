"""Finds cues, the words that give sentences their values, and groups them to be held out.

In *The old cats* against *The big dog* the cues are *cats* and *dog*. *Cat* and *cats* are one
unit, since a fit that has seen the one knows much of the other. Words are numbered by a hash of
their text, so nothing here depends on the order of the rows.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from geoprobe.core.links import linked
from geoprobe.data.spacing import words_of
from geoprobe.data.splits import text_key
from geoprobe.data.tasks.answers import members_of
from geoprobe.data.tasks.task import Pair, Sentence

_MAX_UNIT_SIZE = 6  # a larger set of mutually paired cues was paired at random
_MAX_SUFFIX_LENGTH = 3
_MIN_STEM_LENGTH = 3
_MIN_PURITY = 0.8  # the fraction of a telling word's occurrences that have one value
_MAX_FRAME_FRACTION = 0.25  # of the pairs; a word that more have in both sentences is a frame's

PairValues = Sequence[tuple[str, ...]]
"""For each pair, the base's value and the source's."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cues:
    """The cue of each sentence: the word that gives it its value, as *cats* gives the plural.

    Each array is (pairs, 2), for the base and the source.

    Attributes:
        words: An id for each distinct (cue, value). A shuffle gives each of these a new value.
        values: Indices into `value_names`.
        lexemes: The forms of one word share an id.
        units: Lexemes that are paired with each other share an id, and are held out together.
        texts: The cues themselves; "" where a sentence only lacks a word of its partner.
        telling_words: The set of all of a sentence's words that tell the values apart: its cue, and
            any other such as *these* in *These keys*.
    """

    words: np.ndarray
    values: np.ndarray
    lexemes: np.ndarray
    units: np.ndarray
    value_names: Sequence[str]
    texts: np.ndarray
    telling_words: np.ndarray

    def take(self, rows: np.ndarray) -> "Cues":
        """Returns the cues of the pairs at `rows`, with `words` and `units` re-indexed."""
        words, units = (
            np.unique(ids[rows], return_inverse=True)[1].reshape(-1, 2)
            for ids in (self.words, self.units)
        )
        values, lexemes, texts = self.values[rows], self.lexemes[rows], self.texts[rows]
        return Cues(
            words, values, lexemes, units, self.value_names, texts, self.telling_words[rows]
        )

    def map_words_to_lexemes(self) -> dict[str, int]:
        """Returns an ID for each telling word, which is equal for the forms of one word."""
        words = sorted(set().union(*self.telling_words.flat))
        return dict(zip(words, assign_lexeme_ids(words).tolist(), strict=True))

    def find_novel_pairs(self, fitted_rows: np.ndarray) -> np.ndarray:
        """Returns a mask of the pairs that share no telling word with those at `fitted_rows`."""
        fitted_words = set().union(*self.telling_words[fitted_rows].flat)
        return np.array([fitted_words.isdisjoint(a | b) for a, b in self.telling_words], bool)

    def index_by_word(self, ids: np.ndarray) -> np.ndarray:
        """Turns `values`, `lexemes` or `units`, each (pairs, 2), into one entry for each word."""
        by_word = np.zeros(self.words.max() + 1, int)
        by_word[self.words] = ids
        return by_word

    def count_lexemes_by_value(self) -> dict[str, int]:
        """How many lexemes show each value."""
        occurring = set(zip(self.values.flat, self.lexemes.flat, strict=True))
        return collections.Counter(self.value_names[value] for value, _ in sorted(occurring))


def split_casefolded_words(text: str) -> list[str]:
    """Returns a text's words case-folded, the form in which cues are compared."""
    return [word.strip().casefold() for word in words_of(text)]


def get_frame(pair: Pair) -> str:
    """Returns the words that the base and the source have in common, sorted.

    >>> base, source = (Sentence((f"The {noun} said that",), "", "") for noun in ("nurse", "pilot"))
    >>> get_frame(Pair(base, source, {}))
    'said that the'
    """
    base, source = (
        collections.Counter(split_casefolded_words(sentence.text)) for sentence in pair.sentences
    )
    return " ".join(sorted((base & source).elements()))


def _find_cue_candidates(sentence: Sentence, other: Sentence) -> list[str]:
    """Returns a sentence's possible cues: its subject's words, or those that differ from `other`.

    The list is `[""]` if the sentence only lacks words of `other`.
    """
    if sentence.subject:
        return split_casefolded_words(sentence.subject)
    words = split_casefolded_words(sentence.text)
    other_words = split_casefolded_words(other.text)
    if sorted(words) == sorted(other_words):
        return [a for a, b in zip(words, other_words, strict=True) if a != b] or [""]
    return list(collections.Counter(words) - collections.Counter(other_words)) or [""]


def _find_frame_words(pairs: Sequence[Pair]) -> set[str]:
    """Returns the words that many pairs have in both their sentences, such as *the*."""
    counts = collections.Counter(word for pair in pairs for word in set(get_frame(pair).split()))
    return {word for word, count in counts.items() if count > _MAX_FRAME_FRACTION * len(pairs)}


def _find_telling_words(
    pairs: Sequence[Pair], values: PairValues
) -> tuple[list[str], list[set[str]]]:
    """Returns each sentence's cue and all its telling words, with each base before its source.

    Among the words that set a sentence apart from its partner, the telling ones occur mostly with
    one value. The cue is the one that occurs most with the sentence's value and least with others,
    unless a rarer telling word is another sentence's cue. So beside *The keys*, the cue of *These
    keys* is *keys*.
    """
    candidates = []
    for pair in pairs:
        base, source = pair.sentences
        candidates += [_find_cue_candidates(base, source), _find_cue_candidates(source, base)]
    sentences = list(zip(candidates, itertools.chain(*values), strict=True))
    counts = collections.Counter(word for words in candidates for word in words)
    by_value = collections.Counter((word, value) for words, value in sentences for word in words)
    frame_words = _find_frame_words(pairs)
    best_words = [
        max(reversed(words), key=lambda word: 2 * by_value[word, value] - counts[word])
        for words, value in sentences
    ]
    best_set = set(best_words)
    cues, telling_words = [], []
    for (words, value), best in zip(sentences, best_words, strict=True):
        others = [
            word
            for word in words
            if word[:1].isalnum()
            and word not in frame_words
            and by_value[word, value] >= _MIN_PURITY * counts[word]
        ]
        cues.append(min([best, *filter(best_set.__contains__, others)], key=counts.__getitem__))
        telling_words.append({best, *others} - {""})
    return cues, telling_words


def assign_lexeme_ids(cues: Sequence[str]) -> np.ndarray:
    """Returns an id for each cue, which the forms of one word share.

    A word is linked to those that add a suffix to it or, if it is long, to all but its last letter.
    The rule is language-agnostic. A false link (*Paul*, *Paula*) only holds out more words at once.

    >>> assign_lexeme_ids(["cat", "lady", "cats", "ladies", "car", "1999", "1998"]).tolist()
    [0, 1, 0, 1, 2, 3, 4]
    """
    words = [cue for cue in cues if cue.isalpha()]
    stems = {word for word in words if len(word) >= _MIN_STEM_LENGTH}
    stems |= {word[:-1] for word in words if len(word) > _MIN_STEM_LENGTH + 1 or word[-1] == "y"}
    stems = {stem for stem in stems if len(stem) >= _MIN_STEM_LENGTH}
    suffix_lengths = range(1, _MAX_SUFFIX_LENGTH + 1)
    return linked(
        [{cue} | stems.intersection(cue[:-length] for length in suffix_lengths) for cue in cues]
    )


def _enumerate_texts(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Returns the distinct texts in hash order, and each text's index, (pairs, 2)."""
    distinct = sorted(set(texts), key=lambda text: (text_key(text), text))
    indices = {text: index for index, text in enumerate(distinct)}
    return distinct, np.reshape([indices[text] for text in texts], (-1, 2))


def label_components(edges: np.ndarray) -> np.ndarray:
    """Labels the connected components of a graph whose edges are the rows of `edges`.

    The nodes are numbered from 0, and each gets one label.
    """
    count = edges.max() + 1
    return linked([*np.arange(count)[:, None].tolist(), *edges.tolist()])[:count]


def _assign_unit_ids(lexeme_ids: np.ndarray) -> np.ndarray:
    """Returns (pairs, 2) ids that lexemes share if they are paired in a small component."""
    component = label_components(lexeme_ids)
    is_small = np.bincount(component)[component] <= min(_MAX_UNIT_SIZE, len(component) // 2)
    return np.where(is_small, component, len(component) + np.arange(len(component)))[lexeme_ids]


def find_cues(pairs: Sequence[Pair], values: PairValues, from_examples: bool = False) -> Cues:
    """Finds the cue of each sentence: the word that gives it its value.

    Pairs that are made `from_examples` join unrelated sentences, so their cues are the answers that
    compete.
    """
    if from_examples:
        cues = [answer.strip().casefold() for pair in pairs for answer in pair.answers]
        telling_words = [{cue} for cue in cues]
    else:
        cues, telling_words = _find_telling_words(pairs, values)
    distinct, cue_indices = _enumerate_texts(cues)
    flat_values = list(itertools.chain(*values))
    value_names, value_indices = _enumerate_texts(flat_values)
    words = _enumerate_texts(
        [f"{cue}\n{value}" for cue, value in zip(cues, flat_values, strict=True)]
    )[1]
    lexemes = assign_lexeme_ids(distinct)[cue_indices]
    texts = np.array(cues, object).reshape(-1, 2)
    word_sets = np.array(telling_words, object).reshape(-1, 2)
    return Cues(
        words, value_indices, lexemes, _assign_unit_ids(lexemes), value_names, texts, word_sets
    )


def _get_order_values(pair: Pair, decode: Callable[[list[int]], str]) -> tuple[str, ...]:
    """Returns "the earlier word" or "the later word" for the base's answer and the source's.

    Empty unless both answers occur in both sentences, and the two results differ.
    """
    members = [members_of(answer)[0] for answer in pair.answers]
    answers = [
        split_casefolded_words(member if isinstance(member, str) else decode([member]))[:1]
        for member in members
    ]
    values = []
    for sentence, competing in zip(pair.sentences, (answers, answers[::-1]), strict=True):
        words = [[word] for word in split_casefolded_words(sentence.text)]
        if not all(answer in words for answer in competing):
            return ()
        is_earlier = words.index(competing[0]) < words.index(competing[1])
        values.append("the earlier word" if is_earlier else "the later word")
    return tuple(values) if values[0] != values[1] else ()


def list_labellings(pairs: Sequence[Pair], decode: Callable[[list[int]], str]) -> list[PairValues]:
    """Returns the candidate labellings of the sentences: the task's values, or the answers.

    Where open answers are a choice between two words of the sentence, as in the task `names`, the
    model may keep which of the two it is in place of the word. Those values then come first.
    """
    if pairs[0].base.value:
        return [[tuple(sentence.value for sentence in pair.sentences) for pair in pairs]]
    answers = [tuple(answer.strip() for answer in pair.answers) for pair in pairs]
    orders = list(itertools.takewhile(bool, (_get_order_values(pair, decode) for pair in pairs)))
    return [orders, answers] if len(orders) == len(pairs) else [answers]


def subsample_by_cue(
    pairs: Sequence[Pair], word_ids: np.ndarray, allowed: np.ndarray, max_count: int
) -> np.ndarray:
    """Returns the sorted indices of up to `max_count` pairs in the mask `allowed`.

    It takes one pair for each combination of two cue words in `word_ids` (pairs, 2), then a second,
    and so on. The order of the pairs does not change which are taken.
    """

    def get_hash(row: int) -> str:
        return text_key(*(sentence.text + sentence.answer for sentence in pairs[row].sentences))

    counters: dict[tuple[int, ...], itertools.count] = collections.defaultdict(itertools.count)
    rows = np.array(sorted(np.flatnonzero(allowed).tolist(), key=get_hash), int)
    ranks = [next(counters[tuple(word_ids[row])]) for row in rows]
    return np.sort(rows[np.argsort(ranks, kind="stable")[:max_count]])
