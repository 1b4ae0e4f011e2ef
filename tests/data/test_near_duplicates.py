"""Which texts are near-duplicates, and which only look alike."""

import itertools

import numpy as np
import pytest

from geoprobe.data import near_duplicates
from geoprobe.data.near_duplicates import cluster_near_duplicates
from tests.data.random_texts import generate_texts

pytestmark = pytest.mark.quick

ORIGINAL = "The night train to the coast was delayed for three hours by heavy snow"
VARIANTS = [
    f"RT @ann: {ORIGINAL}",
    f"{ORIGINAL} https://example.org/a?b=1",
    f"@bob {ORIGINAL.upper()}!!! #travel #winter",
    f"{ORIGINAL} -- sent from my phone",
    f"FW: {ORIGINAL}",
    f"{ORIGINAL} 🙁",
    ORIGINAL.removesuffix(" by heavy snow") + "…",
    ORIGINAL.replace("delayed", "dealyed"),
    ORIGINAL.replace("three", "about three"),
    ORIGINAL.replace("coast", "seaside"),
]
DISTINCT_TEXTS = [
    ORIGINAL.replace("was", "was not"),
    ORIGINAL.replace("was", "wasn't"),
    f"It is false that {ORIGINAL}",
    "The night train to the capital left on time in spite of the weather",
]


@pytest.mark.parametrize("text", VARIANTS + DISTINCT_TEXTS)
def test_a_variant_is_linked_and_a_distinct_text_is_not(text):
    cluster_ids = cluster_near_duplicates([ORIGINAL, text, *generate_texts(50)])
    assert (cluster_ids[0] == cluster_ids[1]) == (text in VARIANTS)
    assert len(set(cluster_ids[1:])) == 51


@pytest.mark.parametrize("word_count", [1, 3, 8])
@pytest.mark.parametrize("negation", ["not", "nie jest", "ekki"])
def test_statements_of_a_template_and_their_negations_stay_apart(word_count, negation):
    names = generate_texts(100, word_count)
    texts = [
        f"The town of {name} is {particle} in land{(index + shift) % 7}."
        for index, name in enumerate(names)
        for shift, particle in itertools.product((0, 1), ("", negation))
    ]
    sizes = np.bincount(cluster_near_duplicates(texts))
    assert sizes.max() == 1 if word_count < 8 else sizes.max() <= 4


def test_a_template_with_an_optional_slot_has_no_near_duplicates():
    slots = [generate_texts(count, 2, seed) for seed, count in enumerate((6, 5, 30))]
    texts = list(map(" ".join, itertools.product(*slots, ["and", "and then", "and slowly"])))
    sample = np.random.default_rng(0).choice(texts, 300, replace=False).tolist()
    assert len(set(cluster_near_duplicates(sample))) == 300


def test_markup_that_fills_a_slot_links_nothing():
    links = [f"https://example.org/{index}" for index in range(40)]
    for texts in (links, [f"Please open {link} today" for link in links]):
        assert len(set(cluster_near_duplicates(texts))) == 40


def test_boilerplate_neither_links_texts_nor_hides_a_variant():
    (preamble,) = generate_texts(1, 200, seed=1)
    texts = [f"{preamble} {text}" for text in generate_texts(40)]
    cluster_ids = cluster_near_duplicates([*texts, f"{texts[0]} thank you"])
    assert cluster_ids.tolist() == [*range(40), 0]


def test_overlapping_windows_do_not_chain_into_one_cluster():
    words = generate_texts(1, 1000)[0].split()
    windows = [" ".join(words[start : start + 20]) for start in range(0, 980, 4)]
    assert np.bincount(cluster_near_duplicates(windows)).max() == 1


def test_the_order_of_the_texts_does_not_matter():
    texts = [ORIGINAL, *VARIANTS, *DISTINCT_TEXTS, *generate_texts(400)]
    forward, backward = cluster_near_duplicates(texts), cluster_near_duplicates(texts[::-1])[::-1]
    assert len(set(forward[: len(VARIANTS) + 1])) == 1
    assert ((forward[:, None] == forward[None]) == (backward[:, None] == backward[None])).all()


def test_candidates_equal_those_of_a_comparison_of_all_pairs():
    originals = generate_texts(30)
    texts = [tuple(text.split()[cut:]) for text in originals for cut in (0, 3, 7)]
    trigrams = [{words[i : i + 3] for i in range(len(words) - 2)} for words in texts]
    expected = set()
    for first, second in itertools.combinations(range(len(texts)), 2):
        shared = len(trigrams[first] & trigrams[second])
        larger = max(len(trigrams[first]), len(trigrams[second]))
        if shared and (2 * shared >= larger or larger - shared <= 3):
            expected.add((first, second, shared))
    candidates = near_duplicates._find_candidates(near_duplicates._index_rare_trigrams(texts, 4))
    assert expected and {candidate[:3] for candidate in candidates} == expected


def test_frequent_trigrams_cause_no_comparisons():
    texts = [("all", "texts", "start", "alike", str(index)) for index in range(5000)]
    assert not list(
        near_duplicates._find_candidates(near_duplicates._index_rare_trigrams(texts, 32))
    )
