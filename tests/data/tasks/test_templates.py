"""Templates with values, and templates with samples."""

import json

import pytest

import geoprobe as gp
from geoprobe.data.tasks.answers import members_of
from geoprobe.data.tasks.splitting import split, units

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
TENSE = {
    "templates": ["{time} the {who}"],
    "label": "time",
    "labels": {"past": ["was"], "future": ["will"]},
    "variables": {"time": {"past": ["Once"], "future": ["Soon"]}, "who": ["cook", "crew"]},
}
TOWNS = {f"Town{i}": {"Land": f"Land{i % 7}", "Tongue": f"Tongue{i % 3}"} for i in range(40)}


def load(**changes):
    return gp.load_task(TENSE | changes, pairs=2)


def subjects(task):
    return {sentence.subject for pair in task.pairs for sentence in pair.sentences}


@pytest.mark.parametrize(
    ("frame", "written", "options", "answer"),
    [
        ("{time} the {who}", " was", {}, " was"),
        ("{time} the {who}", " was", {"result_prepend_space": True}, " was"),
        ("{time} the {who}", "was", {"result_prepend_space": False}, "was"),
        ("{time}{who}在", "了", {}, "了"),
        ("{time} the {who} (", "was", {}, "was"),
    ],
)
def test_answers_are_spaced_as_in_a_table(frame, written, options, answer):
    task = load(templates=[frame], labels={"past": [written], "future": ["x"]}, **options)
    assert task.words[answer] == "past"


def test_a_last_space_is_no_region_and_doubled_braces_are_text():
    task = load(templates=["{{{time}}} the {who} "])
    assert task.regions == ("{", "time", "} the", "who") and task.carriers == (1,)
    assert "{Once} the cook" in {pair.base.text for pair in task.pairs}


def test_a_variable_is_one_region_wherever_a_frame_has_it():
    task = gp.load_task(TENSE | {"templates": ["{who} {time} it", *["{time} {who} it"] * 2]})
    assert task.regions == ("opening", "time", "who", "it") and task.carriers == (1,)
    found = {pair.base.text: tuple(map(str.strip, pair.base.spans)) for pair in task.pairs}
    assert found["cook Once it"] == found["Once cook it"] == ("", "Once", "cook", "it")


def test_variables_that_share_a_place_share_a_region_and_its_name():
    variables = TENSE["variables"] | {"what": ["ship"]}
    task = load(templates=["{time} {who} it", "{time} {what} it"], variables=variables)
    assert task.regions == ("opening", "time", "who or what", "it")


def test_a_subject_is_one_region_in_frames_of_other_lengths():
    entry = {"templates": ["{say}, {town} is in", "{town} is in"], "variables": {"say": ["So"]}}
    task = gp.load_task(entry | {"samples": TOWNS, "answer": "Land"})
    assert task.regions == ("opening", "say", ",", "town", "is in") and task.carriers == (3,)
    for pair in split(task, None, 1000, 0)[0].pairs:
        base, source = pair.sentences
        assert base.text in (f"So, {base.subject} is in", f"{base.subject} is in")
        assert source.text == base.text.replace(base.subject, source.subject)


def test_a_misspelt_key_is_reported():
    with pytest.warns(gp.Notice, match="ignored 'prepend_space'"):
        load(prepend_space=False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{who}", "{who", "{ without its partner"),
        ("{who}", "who}", "} without its partner"),
        ('{who}"', '{who}", "{time} {who}"', "from 3 to 4 regions"),
        ('["Soon"]', '["Soon"], "present": ["Now"]', "'present'.*no answer"),
        ('["Soon"]', '["Soon"], "past": ["Then"]', "key 'past' 2 times"),
        ('"label":', '"result_prepend_space": "false", "label":', "without quotes"),
    ],
)
def test_nothing_is_lost_silently(write, old, new, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.load_task(write("t.json", json.dumps(TENSE).replace(old, new)))


@pytest.mark.parametrize("seed", range(5))
def test_dozens_of_values_split_at_every_seed(seed):
    labels = {f"w{i}": [f"w{i}"] for i in range(50)}
    variables = {"time": labels, "who": list("abcdefghijkl")}
    task = gp.load_task(TENSE | {"labels": labels, "variables": variables})
    with pytest.warns(gp.Notice, match="of the 50 values are on one side"):
        train, test = split(task, None, 1000, seed)
    assert (len(train.pairs), len(test.pairs), train.values, test.values) == (240, 60, (), ())
    assert all(p.answers == tuple(f" {s.spans[1]}" for s in p.sentences) for p in test.pairs)


@pytest.mark.parametrize("seed", range(3))
def test_two_attributes_keep_the_same_subjects_on_one_side(write, seed):
    write("towns.json", TOWNS)
    frames = {"templates": ["{town} is in", 'Take {town}: "'], "samples": "towns.json"}
    file = write("t.json", {name: frames | {"answer": name} for name in ("Land", "Tongue")})
    sides = {name: split(gp.load_task(file, name), None, 1000, seed) for name in ("Land", "Tongue")}
    train, test = sides["Land"]
    assert len(subjects(test)) == 8 and subjects(train) == set(TOWNS) - subjects(test)
    assert subjects(sides["Tongue"][1]) == subjects(test) and len(set(units(test))) == 8
    fitted, validation = split(train, None, 1000, seed)
    assert subjects(fitted) == subjects(train) - subjects(validation) and validation.pairs
    for pair in (*train.pairs, *test.pairs, *validation.pairs):
        base, source = pair.sentences
        space = " " * base.text.endswith("in")
        assert source.text == base.text.replace(base.subject, source.subject)
        assert pair.answers == tuple(space + TOWNS[s.subject]["Land"] for s in pair.sentences)
        assert base.answer != source.answer


def test_samples_from_a_table_and_other_variables(write):
    write("towns.csv", "Town;Land\nRome;Italy\nOslo;Norway\nAtlantis;")
    entry = {"templates": ["{say} {town} is in"], "samples": "towns.csv"}
    with pytest.warns(gp.Notice, match="left out 1 samples"):
        task = gp.load_task(write("t.json", entry | {"variables": {"say": ["So", "Yes,"]}}))
    assert len(task.pairs) == 4 and task.carriers == (2,)
    found = {(pair.base.text, pair.source.text, *pair.answers) for pair in task.pairs}
    assert ("So Rome is in", "So Oslo is in", " Italy", " Norway") in found


def test_a_relations_file(write):
    samples = [{"subject": "go", "object": "went"}, {"subject": "see", "object": "saw"}]
    content = {"name": "past", "prompt_templates": ["Today I {}, then I"], "samples": samples}
    found = {(p.base.text, p.base.answer) for p in gp.load_task(write("r.json", content)).pairs}
    assert found == {("Today I go, then I", " went"), ("Today I see, then I", " saw")}


def test_ravels_files_find_each_other(write):
    prompts = write("ravel_town_attribute_to_prompts.json", {"Tongue": ['{"%s": "']})
    with pytest.raises(gp.InputError, match="needs ravel_town_entity_attributes.json"):
        gp.load_task(prompts, "Tongue")
    towns = {"Bern": {"Tongue": "German, French"}, "Oslo": {"Tongue": "Norwegian"}}
    for file in (write("ravel_town_entity_attributes.json", towns), prompts):
        found = {p.base.text: members_of(p.base.answer) for p in gp.load_task(file, "Tongue").pairs}
        assert found == {'{"Bern": "': ("German", "French"), '{"Oslo": "': ("Norwegian",)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"samples": TOWNS}, "the columns land, tongue hold answers; name them with 'answer'"),
        ({"samples": TOWNS, "answer": "x"}, "must name one of the samples' columns: land, tongue"),
        ({"samples": {"A": "x", "B": "x"}}, "two or more different answers"),
        ({"samples": [{"city": "A", "in": "x"}]}, "no column 'town'"),
        ({"samples": TOWNS, "templates": ["{town} {typo}"]}, "without a list are: town, typo"),
    ],
)
def test_a_fault_of_the_samples_is_named(changes, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.load_task({"templates": ["{town} is in"]} | changes)


def test_the_bundled_names_call_for_the_name_that_is_not_repeated():
    task = gp.load_task("names")
    for sentence in (sentence for pair in task.pairs for sentence in pair.sentences):
        words = sentence.text.split()
        repeated = sentence.spans[task.carriers[0]].strip()
        assert {words[1], words[3]} == {repeated, sentence.answer.strip()} and words[1] != words[3]


@pytest.mark.parametrize(
    ("ending", "space"),
    [
        (", sound: /", ""),
        (" is pronounced /", ""),
        (' = "/', ""),
        (" has the handle @", ""),
        (" heißt „", ""),
        (' name="', ""),
        (": 12 /", " "),
        (": yes / no /", " "),
    ],
)
def test_no_space_follows_an_opening_mark(ending, space):
    task = gp.load_task({"templates": ["{word}" + ending], "samples": {"ox": "ɒks", "bee": "biː"}})
    assert {pair.base.answer for pair in task.pairs} == {f"{space}ɒks", f"{space}biː"}


def test_a_description_beside_the_only_task_is_no_second_task():
    with pytest.warns(gp.Notice, match=r"ignored the key\(s\) about"):
        assert gp.load_task({"about": "Two tenses.", "tense": TENSE}, pairs=2).name == "tense"
