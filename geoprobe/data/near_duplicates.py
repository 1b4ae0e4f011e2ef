"""Finds copies and near-duplicates among texts, in time linear in their total length.

A *copy* differs in case, spacing or punctuation only. A *near-duplicate* is one of these:

- a copy once links, mentions, hashtags and a retweet's prefix are removed;
- an extension: the same words, with others added at the start or the end;
- a text with one misspelt word;
- a long text with a few words edited.

Texts are compared by their *rare* word trigrams, which few texts have. The fixed part of a template
and any boilerplate are frequent, so they make no two texts similar. That bound on a trigram's
frequency also bounds the number of comparisons. More rules keep distinct sentences apart. A
negation is no edit. An edit that recurs in several pairs is a template's slot, and so is a chain of
edits that connects many texts. In a set whose rare trigrams mostly recur in unrelated texts, all
texts come from templates, and only the first kind of near-duplicate counts.
"""

import collections
import difflib
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse

from geoprobe.core.links import linked
from geoprobe.data.spacing import UNSPACED

_DASHES = re.compile("[\u2010-\u2015\u2212]")
_BULLETS = "*+•"
_SPACES = re.compile(r"(?<![\d\s])\s+|\s+(?![\d\s])")  # all but those between two digits
_MARKS = r"""[-.,;:!?…¡¿'"`‘’“”„«»@、。，！？；：「」।،؟]"""
_PROSE_MARKS = re.compile(rf"(\d{_MARKS}+(?=\d)|-(?=\d))|{_MARKS}")  # a number's marks are group 1
_MARKUP = re.compile(
    r"(?i)\b(?:https?://|www\.)\S+|(?<!\w)(?:(?:RT|via) +)?@\w+|(?<!\w)#[^\W\d]\w*"
)
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_NEGATION = re.compile(
    r"not?|never|none|nor|neither|nobody|nothing|cannot|false|untrue|incorrect|wrong"
    r"|(?:do|does|did|is|are|was|were|has|have|had|ca|wo|ai|could|would|should|must)?nt"
    r"|nicht|kein\w{0,2}|nie|ne|pas|jamais|non|nunca|não|niet|geen|не|нет|[不没沒非未]"
)

_FREQUENCY_RANGE = 4, 32  # of the number of texts that may share a rare trigram
_MAX_NEGATION_WORDS = 6  # as in "it is not the case that"
_MIN_EXTENSION_TRIGRAMS = 2
_MIN_EDIT_TRIGRAMS = 7
_MIN_EXTENSION_OVERLAP = 0.5
_MIN_EDIT_OVERLAP = 0.6
_MIN_TYPO_WORDS = 5
_MIN_TYPO_SIMILARITY = 0.75
_MIN_SLOT_PAIRS = 3
_MIN_TEMPLATE_FREQUENCY = 3
_CHUNK_ROWS = 4096

Words = tuple[str, ...]


def _normalize_text(text: str) -> str:
    return _DASHES.sub("-", unicodedata.normalize("NFC", text.casefold()))


def canonicalize_text(text: str) -> str:
    """Returns `text` without case, spacing and punctuation, so that its copies are equal."""
    text = _SPACES.sub("", " ".join(_normalize_text(text).split()))
    return _PROSE_MARKS.sub(r"\1", text).lstrip(_BULLETS)


def split_words(text: str) -> Words:
    """Returns the case-folded words of `text`, without punctuation."""
    return tuple(_WORD.findall(_PROSE_MARKS.sub(r"\1", _normalize_text(text))))


def _strip_markup(texts: Sequence[str]) -> list[Words]:
    """Returns each text's words without links, mentions and hashtags.

    A text keeps its markup if nothing else remains, or if the remainder is that of over a quarter
    of `texts`: the markup is then the slot of a template.
    """
    stripped = [split_words(_MARKUP.sub(" ", text)) for text in texts]
    counts = collections.Counter(stripped)
    max_count = max(len(texts) // 4, 2 * _FREQUENCY_RANGE[0])
    return [
        words if words and counts[words] <= max_count else split_words(text)
        for text, words in zip(texts, stripped, strict=True)
    ]


def _iterate_trigrams(words: Words) -> Iterator[Words]:
    return zip(words, words[1:], words[2:], strict=False)


def _index_rare_trigrams(texts: Sequence[Words], max_frequency: int) -> scipy.sparse.csr_array:
    """(texts, trigrams): returns 1 where a text has a trigram of at most `max_frequency` texts."""
    trigram_ids: dict[Words, int] = {}
    columns = [
        {trigram_ids.setdefault(trigram, len(trigram_ids)) for trigram in _iterate_trigrams(words)}
        for words in texts
    ]
    indices = np.fromiter((column for row in columns for column in row), np.int64)
    rows = np.repeat(np.arange(len(texts)), list(map(len, columns)))
    is_rare = np.bincount(indices)[indices] <= max_frequency
    return scipy.sparse.csr_array(
        (np.ones(is_rare.sum(), np.int32), (rows[is_rare], indices[is_rare])),
        shape=(len(texts), len(trigram_ids)),
    )


def _find_candidates(incidence: scipy.sparse.csr_array) -> Iterator[tuple[int, int, int, float]]:
    """Yields the pairs of texts whose rare trigrams overlap enough to be compared word by word.

    Each item has the two indices, the number of shared rare trigrams, and that number as a fraction
    of the larger of the two texts' counts.
    """
    transposed = incidence.T.tocsr()
    rare_counts = np.diff(incidence.indptr)
    for start in range(0, len(rare_counts), _CHUNK_ROWS):
        product = (incidence[start : start + _CHUNK_ROWS] @ transposed).tocoo()
        first, second, shared = product.row + start, product.col, product.data
        larger = np.maximum(rare_counts[first], rare_counts[second])
        # One misspelt word changes three trigrams, however short the text is.
        is_close = (shared >= _MIN_EXTENSION_OVERLAP * larger) | (larger - shared <= 3)
        fields = first, second, shared, shared / larger
        yield from zip(*(f[is_close & (first < second)].tolist() for f in fields), strict=True)


def _is_extension(first: Words, second: Words, common_count: int) -> bool:
    """Whether the `common_count` shared words are contiguous, and no word replaces another."""
    trigrams = [collections.Counter(_iterate_trigrams(words)) for words in (first, second)]
    if (trigrams[0] & trigrams[1]).total() < common_count - 2:
        return False
    return (
        common_count == min(len(first), len(second))
        or first[:common_count] == second[-common_count:]
        or second[:common_count] == first[-common_count:]
    )


def _is_typo(removed: Words, added: Words, word_counts: collections.Counter[str]) -> bool:
    """Whether one word replaces another of similar spelling, and one of the two is unique."""
    if len(removed) != 1 or len(added) != 1:
        return False
    (old,), (new,) = removed, added
    return (
        min(word_counts[old], word_counts[new]) == 1
        and (old + new).isalpha()
        and abs(len(old) - len(new)) <= 1
        and difflib.SequenceMatcher(None, min(old, new), max(old, new)).ratio()
        >= _MIN_TYPO_SIMILARITY
    )


def _find_similar_pairs(
    texts: Sequence[Words], incidence: scipy.sparse.csr_array
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Returns the index pairs of the extensions and typos, and those of the other edits."""
    word_counts = collections.Counter(word for words in texts for word in words)
    variants = []
    pairs_by_edit = collections.defaultdict(list)
    for first, second, shared_count, overlap in _find_candidates(incidence):
        first_words, second_words = (collections.Counter(texts[i]) for i in (first, second))
        removed = tuple(sorted((first_words - second_words).elements()))
        added = tuple(sorted((second_words - first_words).elements()))
        changed = removed + added
        if len(changed) <= _MAX_NEGATION_WORDS and any(map(_NEGATION.fullmatch, changed)):
            continue
        common_count = len(texts[first]) - len(removed)
        if (
            shared_count >= _MIN_EXTENSION_TRIGRAMS
            and overlap >= _MIN_EXTENSION_OVERLAP
            and _is_extension(texts[first], texts[second], common_count)
        ) or (len(texts[first]) >= _MIN_TYPO_WORDS and _is_typo(removed, added, word_counts)):
            variants.append((first, second))
        elif shared_count >= _MIN_EDIT_TRIGRAMS and overlap >= _MIN_EDIT_OVERLAP:
            pairs_by_edit[frozenset((removed, added))].append((first, second))
    edits = [
        pair for pairs in pairs_by_edit.values() if len(pairs) < _MIN_SLOT_PAIRS for pair in pairs
    ]
    return variants, edits


def _label_components(count: int, edges: Sequence[tuple[int, int]]) -> np.ndarray:
    return linked([*((index,) for index in range(count)), *edges])[:count]


def _is_from_templates(incidence: scipy.sparse.csr_array, cluster_ids: np.ndarray) -> bool:
    """Whether most occurrences of rare trigrams are of those that several clusters have."""
    rows, trigram_ids = incidence.tocoo().coords
    trigram_count = max(incidence.shape[1], 1)
    occurrences = np.unique(cluster_ids[rows] * trigram_count + trigram_ids) % trigram_count
    is_recurrent = np.bincount(occurrences)[occurrences] >= _MIN_TEMPLATE_FREQUENCY
    return bool(2 * is_recurrent.sum() > len(occurrences))


def cluster_near_duplicates(texts: Sequence[str]) -> np.ndarray:
    """Returns a cluster ID for each text, equal for near-duplicates and for identical texts.

    The clusters do not depend on the order of `texts`.

    >>> texts = ["Lodz is in Poland.", "RT @ann: Lodz is in Poland #geo", "Lodz is not in Poland."]
    >>> cluster_near_duplicates(texts).tolist()
    [0, 0, 1]
    """
    if not texts:
        return np.zeros(0, int)
    distinct_texts = list(dict.fromkeys(texts))
    indices: dict[Words, int] = {}
    index_of_text = {
        text: indices.setdefault(words, len(indices))
        for text, words in zip(distinct_texts, _strip_markup(distinct_texts), strict=True)
    }
    count = len(indices)
    max_frequency = int(np.clip(count // 20, *_FREQUENCY_RANGE))
    incidence = _index_rare_trigrams(list(indices), max_frequency)
    variants, edits = _find_similar_pairs(list(indices), incidence)
    cluster_ids = np.arange(count)
    for edges in (variants, variants + edits):
        components = _label_components(count, edges)
        is_small = np.bincount(components)[components] <= max_frequency
        cluster_ids = np.where(is_small, cluster_ids.max() + 1 + components, cluster_ids)
    if _is_from_templates(incidence, cluster_ids):
        cluster_ids = np.arange(count)
    return linked([[cluster_ids[index_of_text[text]]] for text in texts])
