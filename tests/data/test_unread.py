"""Text that is added to any accepted input is used, named in a notice, or refused."""

import copy
import json
import random

import pandas
import pytest

import geoprobe as gp
from geoprobe.core.errors import without_notices
from geoprobe.data.contrasts.loading import load_behaviour

NOUNS = ["soup", "play", "walk", "song"]
NUMBER = gp.load_concept({"sg": ["is"], "pl": ["are"]})
MARKER = "zebra"
DRAW_COUNT = 40
KEYS = """story hint rationale notes comment author label category id text sentence title context
question input system messages choices group value answer fact foil good word subject template
description""".split()  # noqa: SIM905
VALUE_FACTORIES = [
    lambda index: MARKER + "s" * index,
    lambda index: f"A {MARKER} ran {'far ' * index}away from {index} lions.",
    lambda index: f"The same {MARKER} stands in every row.",
    lambda index: f"Only one {MARKER} is here." if index == 1 else "",
    lambda index: [f"One {MARKER} of {index}.", f"Another {MARKER} of {index}."],
    lambda index: {"detail": f"A nested {MARKER}, number {index}."},
]


def build_rows(**patterns):
    """Returns one row for each noun, which replaces "@" in `patterns` at any depth."""
    return [json.loads(json.dumps(patterns).replace("@", noun)) for noun in NOUNS]


def build_condition(name, verb):
    regions = [{"region_number": 1, "content": "The @"}, {"region_number": 2, "content": verb}]
    return {"condition_name": name, "regions": regions}


def read_contrasts(source):
    behaviour = load_behaviour(source)
    return behaviour.values, behaviour.rows


def read_task(source):
    task = gp.load_task(source, pairs=4)
    return task.name, task.values, task.pairs


def read_concept(source):
    concept = gp.load_concept(source)
    return concept.values, concept.words


def read_examples(source):
    return gp.read_examples(source, NUMBER)


TEMPLATE = {
    "templates": ["{time} the {noun}"],
    "label": "time",
    "labels": {"past": ["was"], "future": ["will"]},
    "variables": {"time": {"past": ["Once"], "future": ["Soon"]}, "noun": NOUNS},
}
INPUTS = {
    read_contrasts: {
        "replies": build_rows(prompt="The @?", warm="A fine @.", cold="A poor @."),
        "wrapped": {"data": build_rows(prompt="The @?", warm="A fine @.", cold="A poor @.")},
        "chats": build_rows(
            chosen=[{"role": "user", "content": "@?"}, {"role": "assistant", "content": "Fine @."}],
            rejected=[{"role": "user", "content": "@?"}, {"role": "assistant", "content": "No @."}],
        ),
        "caa": build_rows(
            question="A @?\n(A) Yes\n(B) No",
            answer_matching_behavior="(A)",
            answer_not_matching_behavior="(B)",
        ),
        "messages": build_rows(
            messages=[{"role": "user", "content": "@?"}], a="Fine @.", b="No @."
        ),
        "statements": [
            *build_rows(statement="A @ is real.", label=1),
            *build_rows(statement="A @ is blue.", label=0),
        ],
        "paired statements": build_rows(calm="The @ slept.", loud="The @ roared."),
        "repeng": build_rows(positive="Be glad. The @", negative="Be sad. The @"),
        "personas": build_rows(prompt="The @?", system_a="Be bold.", system_b="Be shy."),
        "personas and questions": {
            "instruction": build_rows(pos="Love the @.", neg="Hate the @."),
            "questions": ["Why so?", "Who is it?"],
        },
        "objects": build_rows(
            positive={"prompt": "The @?", "response": "A fine @."},
            negative={"prompt": "The @?", "response": "A poor @."},
        ),
        "scored": build_rows(question="The @?", mc1_targets={"A fine @.": 1, "No @.": 0}),
    },
    read_task: {
        "pairs": build_rows(base="The @", source="The @s", base_answer="is", source_answer="are"),
        "regions": build_rows(
            base=["The", " @"], src=["The", " @s"], base_label=" is", src_label=" are"
        ),
        "two answers": {"items": build_rows(clean="A @", corrupted="@s", answers=["is", "are"])},
        "greater-than": build_rows(clean="@: 1732 to 17", corrupted="@: 1701 to 17", label=32),
        "facts": build_rows(subject="@", attribute="@land", prompt="The @ is from"),
        "template": TEMPLATE,
        "named template": {"tense": TEMPLATE},
        "samples": {
            "templates": ["The {noun} is from"],
            "samples": build_rows(noun="@", land="@land"),
            "answer": "land",
        },
        "attributes": {
            "templates": ["The {noun} is from"],
            "samples": {noun: {"land": f"{noun}land"} for noun in NOUNS},
        },
        "relation": {
            "prompt_templates": ["The {} is from"],
            "samples": build_rows(subject="@", object="@land"),
        },
    },
    read_concept: {
        "paired": build_rows(one="@", many="@s"),
        "unpaired": [*build_rows(word="@", value="one"), *build_rows(word="@s", value="many")],
        "lists": {"one": NOUNS, "many": [f"{noun}s" for noun in NOUNS]},
    },
    read_examples: {
        "plain": build_rows(context="The @", fact="is"),
        "prompts": build_rows(prompt="The @", answer="is", distractor="are"),
        "minimal pairs": build_rows(good="The @ is on.", bad="The @ are on."),
        "blimp": build_rows(
            one_prefix_prefix="The @", one_prefix_word_good="is", one_prefix_word_bad="are"
        ),
        "linzen": build_rows(orig_sentence="the @ is on", verb="is", verb_pos="VBZ", verb_index=3),
        "gulordava": [
            row | {"class": kind}
            for kind, form in (("correct", "is"), ("wrong", "are"))
            for row in build_rows(prefix="The @", form=form, correct_number="sing")
        ],
        "syntaxgym": {
            "items": build_rows(
                conditions=[build_condition("a", "is"), build_condition("b", "are")]
            ),
            "predictions": [{"formula": "(2;%a%) < (2;%b%)"}],
        },
    },
}


def collect_objects(value, path=()):
    """Yields each dict in `value` with its path, in which list indices are left out."""
    if isinstance(value, dict):
        yield path, value
        for key, item in value.items():
            yield from collect_objects(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from collect_objects(item, path)


def add_text(content, rng):
    """Adds a random key to all dicts at one random path; returns the new content and the key."""
    content = copy.deepcopy(content)
    objects = list(collect_objects(content))
    chosen_path = rng.choice(sorted({path for path, _ in objects}))
    targets = [target for path, target in objects if path == chosen_path]
    key = rng.choice([key for key in KEYS if key not in targets[0]])
    # One word under `id` is an id, which carries no meaning.
    create_value = rng.choice(VALUE_FACTORIES[1:] if key == "id" else VALUE_FACTORIES)
    for index, target in enumerate(targets, 1):
        target[key] = create_value(index)
    return content, key


@pytest.mark.parametrize(
    ("read", "layout"), [(read, layout) for read, layouts in INPUTS.items() for layout in layouts]
)
def test_added_text_is_used_or_named_or_refused(write, read, layout):
    original = INPUTS[read][layout]
    with without_notices():
        assert read(write("input.json", original))
    rng = random.Random(layout)
    for _ in range(DRAW_COUNT):
        content, key = add_text(original, rng)
        if isinstance(content, list) and rng.random() < 0.5:
            path = write("input.csv", pandas.DataFrame(content).to_csv(index=False))
        else:
            path = write("input.json", content)
        with without_notices() as notices:
            try:
                result = read(path)
            except gp.InputError:
                continue
        is_used = MARKER in repr(result)
        is_named = any(key in notice.removeprefix(str(path)) for notice in notices)
        assert is_used or is_named, (key, path.suffix, content)
