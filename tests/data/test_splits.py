"""The one rule for leaks."""

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.data import splits
from geoprobe.data.contrasts import behaviour
from geoprobe.data.labelled.loading import Labelled, LabelledText
from geoprobe.data.labelled.splitting import split_labelled_sets
from geoprobe.data.tasks import splitting
from geoprobe.data.tasks.task import Pair, Sentence
from tests.data.random_texts import generate_texts

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
FORMS = "{}", "RT @ann: {}", "{} https://example.org/x", "{} #news"

ALIKE = [
    ("The  cat's toy", "the cat ’s toy"),
    ('"Don\'t," she said.', "`` do n't , '' she said"),
    ("A well-known 1,000", "a well @-@ known 1 , 000"),
    ("* There", "there"),
    ("In 1990–91", "in 1990 - 91"),
    ("2+3 =", "2 + 3="),
    ("L'été", "l' e\u0301te\u0301"),
    ("他说，", "他 说"),
]
UNLIKE = [
    ("2+3 =", "2-3 ="),
    ("2-3 =", "23 ="),
    ("1  23", "12 3"),
    ("1.5 is", "15 is"),
    ("It is -5", "It is 5"),
    ("(2+3)*4", "2+3*4"),
    ("x < y", "x > y"),
    ("I feel 🙂", "I feel 🙁"),
    ("लड़का", "लड़की"),  # they differ in a vowel sign, which is no letter to a regex
]


@pytest.mark.parametrize("texts", ALIKE + UNLIKE)
def test_examples_and_pairs_are_joined_by_one_rule(texts):
    examples = [{"context": text, "fact": "is"} for text in texts]
    examples = gp.read_examples(examples, gp.load_concept({"sg": ["is"], "pl": ["are"]}))
    pairs = [Pair(Sentence((text,), "sg", " is"), None, {}) for text in texts]
    for rows in (examples, pairs):
        assert splits.find_group_ids(rows).tolist() == [0, int(texts in UNLIKE)]


def build_set(texts, groups=None, name="rows"):
    groups = groups or [""] * len(texts)
    rows = [LabelledText(text, "ab"[i % 2], str(groups[i])) for i, text in enumerate(texts)]
    return Labelled(name, rows, None)


def split_sets(main, test_set=None, transfer_sets=(), max_count=10_000):
    return split_labelled_sets(main, test_set, transfer_sets, ["a", "b"], max_count, 0)


def find_originals(texts, originals):
    return {original for original in originals if any(original in text for text in texts)}


def test_coin_flip_labels_cannot_be_predicted_from_near_duplicates():
    originals = generate_texts(200)
    labels = np.random.default_rng(0).choice(["a", "b"], 200).tolist()
    rows = [
        LabelledText(form.format(text), label)
        for text, label in zip(originals, labels, strict=True)
        for form in FORMS
    ]
    with pytest.warns(gp.Notice, match="Found 600 near-duplicates among the 800 texts"):
        result = split_sets(Labelled("posts", rows, None))
    by_split = [
        find_originals([result.rows[index].content for index in indices], originals)
        for indices in (result.train, result.validation, result.test)
    ]
    assert len(result.rows) == 800 and sum(map(len, by_split)) == 200
    assert len(set(result.group_ids[result.test])) == len(by_split[2]) == 40


def test_near_duplicates_of_a_test_or_a_fitted_text_are_left_out():
    texts = generate_texts(80)
    test_set = build_set([FORMS[1].format(text) for text in texts[:10]])
    transfer = build_set([FORMS[3].format(text) for text in texts[50:]], name="other")
    result = split_sets(build_set(texts[:60]), test_set, [transfer])
    assert len(result.train) + len(result.validation) == 50 and len(result.test) == 10
    assert len(result.transfer["other"]) == 20


def test_negations_remain_as_a_transfer_set():
    names = generate_texts(60, 2)
    main, negated = (
        build_set([f"{name} is {word} a town" for name in names]) for word in ("", "not")
    )
    assert len(split_sets(main, None, [negated]).transfer["rows"]) == 60


def test_near_duplicates_that_chain_all_groups_are_left_out():
    originals = generate_texts(200)
    copies = [FORMS[1].format(text) for text in originals[10::10]]
    main = build_set(originals + copies, [index // 10 for index in range(200)] + list(range(19)))
    with pytest.warns(gp.Notice, match="Left out .* with a held-out row"):
        result = split_sets(main)
    by_split = [
        find_originals([result.rows[index].content for index in indices], originals)
        for indices in (result.train, result.validation, result.test)
    ]
    assert sum(map(len, by_split)) == 200 and min(map(len, by_split)) >= 30


@pytest.mark.parametrize("template", ["{}", "doc-{}"])
def test_groups_that_two_sets_number_independently_are_distinct(template):
    main = build_set(generate_texts(160), [template.format(index // 4) for index in range(160)])
    test_set = build_set(generate_texts(84, seed=1), [template.format(i // 4) for i in range(84)])
    with pytest.warns(gp.Notice, match="count as different groups"):
        result = split_sets(main, test_set)
    assert len(result.train) + len(result.validation) == 160


@pytest.mark.parametrize(
    ("template", "has_topics"), [("{}", True), ("{}x", False), ("1000{:02}", False)]
)
def test_equal_ids_are_one_group_if_texts_are_related_or_ids_are_no_counter(template, has_topics):
    topics = generate_texts(40, 1, seed=2) if has_topics else [""] * 40

    def build_grouped_set(count, seed):
        texts = [
            f"{topics[i // 4]} {text}" for i, text in enumerate(generate_texts(count, 8, seed))
        ]
        return build_set(texts, [template.format(index // 4) for index in range(count)])

    result = split_sets(build_grouped_set(160, 0), build_grouped_set(84, 1))
    assert len(result.train) + len(result.validation) == 76


def test_contrasts_keep_near_duplicates_together():
    originals = generate_texts(20)
    rows = [behaviour.ContrastRow(form.format(text)) for text in originals for form in FORMS]
    by_split = [[row.prompt for row in part.rows] for part in behaviour.split(rows, 0, 1000)]
    assert [len(find_originals(prompts, originals)) for prompts in by_split] == [10, 4, 6]
    assert sum(map(len, by_split)) == 80


def test_pairs_keep_near_duplicates_together():
    originals = generate_texts(20)
    rows = [
        {"base": f"{form.format(text)} he", "source": f"{form.format(text)} they"}
        | {"base_answer": " is", "source_answer": " are"}
        for text in originals
        for form in FORMS
    ]
    tasks = splitting.split(gp.load_task(rows), None, 1000, 0)
    by_split = [[pair.base.text for pair in task.pairs] for task in tasks]
    assert [len(find_originals(texts, originals)) for texts in by_split] == [16, 4]


@pytest.mark.parametrize(
    "link",
    [
        {"texts": ["Rain is forecast for the weekend"]},
        {"texts": [], "keys": ["lexeme 1"]},
        {"texts": [], "groups": ["g"]},
    ],
)
def test_a_leaking_assignment_is_corrected_and_the_test_split_stays_whole(link):
    rows = [splits.RowLinks(**link)] * 3 + [splits.RowLinks(["Something else"])]
    proposed = np.array([splits.TRAIN, splits.TEST, splits.VALIDATION, splits.TRAIN])
    with pytest.warns(gp.Notice, match="Left out 2 of 4 rows"):
        split_ids = splits.split_rows(rows, lambda _: proposed, "rows").split_ids
    assert split_ids.tolist() == [splits.LEFT_OUT, splits.TEST, splits.LEFT_OUT, splits.TRAIN]


def test_conflicts_are_resolved_without_emptying_a_split():
    keys = [[f"key {index}"] for index in range(10) for _ in range(3)]
    split_ids = splits.resolve_conflicts(keys, np.tile(np.arange(3), 10), (0.5, 0.2, 0.3))
    assert ((split_ids.reshape(10, 3) != splits.LEFT_OUT).sum(1) == 1).all()
    assert np.bincount(split_ids[split_ids >= 0]).tolist() == [5, 2, 3]
