"""The three splits of an erasure's task share no cue word."""

import itertools

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.studies.common.pairs.cue_words import find_cues, list_labellings
from geoprobe.studies.erase.splitting import drop_pairs_with_test_words, split_by_telling_words

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::geoprobe.Notice")]

MEN = "pilot miner boxer judge guard chief baker coach tutor clerk".split()  # noqa: SIM905
WOMEN = "nurse nanny model maid typist dancer singer florist aide cook".split()  # noqa: SIM905
VERBS = "said knew hoped felt saw heard wrote found swore added noted feared".split()  # noqa: SIM905


def template(words=10, verbs=12):
    variables = {"job": {"m": MEN[:words], "f": WOMEN[:words]}, "verb": VERBS[:verbs]}
    labels = {"m": ["he"], "f": ["she"]}
    frames = ["The {job} {verb} that"]
    return gp.load_task(
        {"templates": frames, "label": "job", "labels": labels, "variables": variables}
    )


def table(jobs, verbs=VERBS[:3], **more):
    rows = [
        {"base": f"The {man} {verb} that", "source": f"The {woman} {verb} that"}
        | {"base_answer": " he", "source_answer": " she", "base_value": "m", "source_value": "f"}
        | {key: of(man, verb) for key, of in more.items()}
        for (man, woman), verb in itertools.product(jobs, verbs)
    ]
    return gp.load_task(rows)


def split_task(task, test_task=None, seed=0):
    return split_by_telling_words(task, test_task, 1000, seed, str)


def column(task_split, index):
    return {s.text.split()[index] for pair in task_split.pairs for s in pair.sentences}


def are_apart(splits, index):
    return all(
        a.isdisjoint(b)
        for a, b in itertools.combinations([column(p, index) for p in splits[:3]], 2)
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_template_is_split_by_words_and_frames_and_keeps_each_words_value(seed):
    splits = split_task(template(), seed=seed)
    assert are_apart(splits, 1) and are_apart(splits, 2) and splits.holds_out == "words and frames"
    assert [len(column(task_split, 1)) for task_split in splits[:3]] == [10, 4, 6]
    for pair in itertools.chain(*(task_split.pairs for task_split in splits[:3])):
        base, source = (sentence.text.split() for sentence in pair.sentences)
        assert base[2:] == source[2:]
        assert pair.answers == ((" he", " she") if base[1] in MEN else (" she", " he"))


def test_few_frames_serve_all_parts():
    splits = split_task(template(verbs=3))
    assert are_apart(splits, 1) and splits.holds_out == "words" and len(splits.test.pairs) >= 7


def test_a_table_keeps_its_own_sentences():
    task = table(itertools.product(MEN, WOMEN))
    with pytest.warns(gp.Notice, match="Left out 186 of 300 pairs"):
        splits = split_task(task)
    assert are_apart(splits, 1)
    assert all(pair in task.pairs for task_split in splits[:3] for pair in task_split.pairs)


def test_fixed_partners_lose_no_pair():
    splits = split_task(table(zip(MEN, WOMEN, strict=True)))
    assert are_apart(splits, 1) and [len(task_split.pairs) for task_split in splits[:3]] == [
        15,
        6,
        9,
    ]


def test_a_word_and_its_plural_stay_together():
    splits = split_task(gp.load_task("number"))
    stems = [
        {word.removesuffix("s").removesuffix("e") for word in column(p, 1)} for p in splits[:3]
    ]
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(stems, 2))


def test_a_group_stays_in_one_part():
    splits = split_task(table(zip(MEN, WOMEN, strict=True), VERBS, group=lambda _, verb: verb))
    assert are_apart(splits, 1) and are_apart(splits, 2)


def test_a_test_task_is_the_whole_test_and_its_words_are_not_trained_on():
    tested = table(zip(MEN[:3], WOMEN[:3], strict=True), ["thought"])
    for task in (table(zip(MEN, WOMEN, strict=True)), template()):
        splits = split_task(task, tested)
        assert splits.test.pairs == tested.pairs and are_apart(splits, 1)


def test_a_test_task_with_the_tasks_own_words_gives_up_most_of_them():
    jobs = list(zip(MEN, WOMEN, strict=True))
    with pytest.warns(gp.Notice, match="has the task's own cue words"):
        splits = split_task(table(jobs), table(jobs, ["thought"]))
    assert are_apart(splits, 1) and column(splits.test, 2) == {"thought"}


def test_subjects_are_held_out():
    splits = split_task(gp.load_task("facts"))
    subjects = [{s.subject for pair in p.pairs for s in pair.sentences} for p in splits[:3]]
    assert splits.holds_out == "subjects" and sum(map(len, subjects)) == len(set.union(*subjects))


def test_too_few_words_are_refused_with_what_to_add():
    with pytest.raises(gp.InputError, match=r"4 cue words for 'm' \(boxer, judge, .*add 2 or more"):
        split_task(template(words=4))


def test_a_test_task_with_other_values_is_refused():
    with pytest.raises(gp.InputError, match="they must match"):
        split_task(template(), gp.load_task("number"))


def test_a_task_to_keep_does_not_bring_the_test_words_into_the_fit():
    erased, kept = split_task(template()), split_task(template(), seed=1)
    assert column(kept.train, 1) & column(erased.test, 1)
    cleaned = drop_pairs_with_test_words(kept, erased, str)
    assert not column(cleaned.train, 1) & column(erased.test, 1) and cleaned.test == kept.test
    with pytest.raises(gp.InputError, match="some pairs with other words"):
        drop_pairs_with_test_words(erased._replace(train=erased.test), erased, str)


NOUNS = MEN + WOMEN
DETERMINERS = ("This", "These"), ("The", "The")


def build_number_table(nouns=NOUNS, determiners=DETERMINERS, ending=lambda noun: "door"):
    rows = [
        {"base": f"{one} {noun} {place} the {ending(noun)}"}
        | {"source": f"{many} {noun}s {place} the {ending(noun)}"}
        | {"base_answer": " is", "source_answer": " are", "base_value": "sg", "source_value": "pl"}
        for noun, (one, many), place in itertools.product(nouns, determiners, ("near", "behind"))
    ]
    return gp.load_task(rows)


def build_number_examples(nouns):
    rows = [
        {"context": f"The old {noun}{suffix} {place} my house", "fact": fact}
        for noun, place in itertools.product(nouns, ("by", "in", "at"))
        for suffix, fact in (("", "is"), ("s", "are"))
    ]
    return gp.load_task(rows, concept=gp.load_concept({"sg": ["is"], "pl": ["are"]}))


def collect_nouns(task):
    words = {word for pair in task.pairs for s in pair.sentences for word in s.text.split()}
    return {word.removesuffix("s") for word in words} & set(NOUNS)


@pytest.mark.parametrize("seed", range(3))
def test_determiners_and_nouns_are_each_in_one_split(seed):
    splits = split_task(build_number_table(), seed=seed)
    assert [len(collect_nouns(task_split)) for task_split in splits[:3]] == [10, 4, 6]
    assert are_apart(splits, 1) and splits.holds_out == "words"
    assert [column(task_split, 0) for task_split in splits[:3]] == [
        {"This", "These", "The"},
        {"The"},
        {"The"},
    ]


def test_a_determiner_in_every_pair_is_refused():
    with pytest.raises(gp.InputError, match=r"1 cue words for 'sg' \(this\)"):
        split_task(build_number_table(determiners=DETERMINERS[:1]))


def test_a_pair_with_a_fitted_determiner_is_not_novel():
    pairs = build_number_table(NOUNS[:3]).pairs
    cues = find_cues(pairs, list_labellings(pairs, str)[0])
    assert (
        cues.find_novel_pairs(np.arange(4)).tolist() == [False] * 4 + [False, False, True, True] * 2
    )


@pytest.mark.parametrize("test_nouns", [NOUNS[:5], NOUNS])
@pytest.mark.parametrize("has_test_examples", [True, False])
def test_examples_and_given_pairs_share_no_noun(test_nouns, has_test_examples):
    if has_test_examples:
        splits = split_task(build_number_table(), build_number_examples(test_nouns))
    else:
        splits = split_task(build_number_examples(NOUNS), build_number_table(test_nouns))
    nouns = [collect_nouns(task_split) for task_split in splits[:3]]
    assert min(map(len, nouns)) >= 2 and nouns[2].isdisjoint(nouns[0] | nouns[1])
    if has_test_examples:  # otherwise only the test pairs show which words tell the values apart
        assert nouns[0].isdisjoint(nouns[1])
    assert splits.holds_out == "words"


def test_examples_alone_claim_no_new_words():
    assert split_task(build_number_examples(NOUNS)).holds_out == "sentences"


def test_a_test_cue_is_in_no_training_frame():
    task = build_number_table(ending=lambda noun: NOUNS[NOUNS.index(noun) - 7])
    splits = split_task(task)
    assert (
        column(splits.test, 1).isdisjoint(column(splits.train, 4)) and splits.holds_out == "words"
    )


def test_test_cues_that_most_frames_have_are_not_called_new_words():
    assert split_task(gp.load_task("names")).holds_out == "cue words and frames"
