"""Following the advice of a reader's error or notice gives the right result.

Where a message spells out a flag, the test parses the flag from the message.
"""

import json
import re

import pytest

import geoprobe as gp
from geoprobe.core.errors import without_notices
from geoprobe.data.contrasts.loading import load_behaviour, load_unrelated
from geoprobe.data.tasks.answers import members_of

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

NUMBER = gp.load_concept({"sg": ["is", "has"], "pl": ["are", "have"]})
STORIES = ["Ann came home late.", "Tom lost his way."]


def get_message(read, *args, **kwargs):
    """Returns the error of the call, or else its notices."""
    with without_notices() as notices:
        try:
            read(*args, **kwargs)
        except gp.InputError as error:
            return str(error)
    return "\n".join(notices)


def parse_columns(message):
    """Returns the mapping of each `--columns` flag in `message`."""
    flags = re.findall(r"--columns (\w+=[\w+]+(?:,\w+=[\w+]+)*)", message)
    return [dict(pair.split("=") for pair in flag.split(",")) for flag in flags]


def add_column(rows, name, cells):
    return [row | {name: cell} for row, cell in zip(rows, cells, strict=True)]


def drop_column(rows, name):
    return [{key: cell for key, cell in row.items() if key != name} for row in rows]


def read_contrast(source, **options):
    row = load_behaviour(source, **options).rows[0]
    return row.prompt, row.replies or row.cued


def read_pair(source, **options):
    task = gp.load_task(source, **options)
    pair = min(task.pairs, key=lambda pair: pair.base.text)
    answers = ("/".join(map(str, members_of(answer))) for answer in pair.answers)
    return pair.base.text, pair.source.text, *answers


def read_values(source, **options):
    return gp.load_task(source, **options).values


def read_words(source, **options):
    concept = gp.load_concept(source, **options)
    return {word: concept.values[value] for word, value in concept.words.items()}


def read_example(source, concept=NUMBER, **options):
    example = gp.read_examples(source, concept, **options)[0]
    return example.context, example.fact, example.foil


REPLIES = [
    {"prompt": "Tea?", "warm": "Yes, please.", "cold": "Not for me."},
    {"prompt": "Cake?", "warm": "With joy.", "cold": "No, never."},
]
CONTRAST = ("Tea?", ("Yes, please.", "Not for me."))
CAA = [
    {"question": prompt, "answer_matching_behavior": warm, "answer_not_matching_behavior": cold}
    for prompt, warm, cold in map(dict.values, REPLIES)
]
STATEMENTS = [{"statement": "Ice is hot.", "label": 0}, {"statement": "Ice is cold.", "label": 1}]
PERSONAS = {"instruction": [{"pos": "Be bold.", "neg": "Be shy."}]}
CUED = tuple((("system", text), ("user", "Why so?")) for text in ("Be bold.", "Be shy."))
PAIRS = [
    {"base": "A key", "source": "Two keys", "base_answer": "is", "source_answer": "are"},
    {"base": "Dogs", "source": "One dog", "base_answer": "are", "source_answer": "is"},
]
PAIR = ("A key", "Two keys", " is", " are")
FACTS = [
    {"subject": "Oslo", "prompt": "Oslo is in", "attribute": "Norway"},
    {"subject": "Rome", "prompt": "Rome is in", "attribute": "Italy"},
]
FACT = ("Oslo is in", "Rome is in", " Norway", " Italy")
TEMPLATE = {
    "templates": ["{time} the {who}"],
    "label": "time",
    "labels": {"past": ["was"], "future": ["will"]},
    "variables": {"time": {"past": ["Once"], "future": ["Soon"]}, "who": ["cook"]},
}
DRAWN = ("Once the cook", "Soon the cook", " was", " will")
SAMPLES = {"templates": ["{town} is in"], "samples": {"Oslo": "Norway", "Rome": "Italy"}}
EXAMPLES = [{"prompt": "The key", "fact": "is"}, {"prompt": "The dogs", "fact": "are"}]
MINIMAL_PAIRS = [{"good": "It is.", "bad": "It are."}, {"good": "We are.", "bad": "We is."}]
WORDS = {"is": "sg", "are": "pl", "has": "sg", "have": "pl"}


@pytest.mark.parametrize(
    ("read", "rows"),
    [
        (read_contrast, CAA),
        (read_pair, PAIRS),
        (read_pair, add_column(FACTS, "relation", ["land", "land"])),
        (read_example, EXAMPLES),
        (read_example, MINIMAL_PAIRS),
    ],
)
def test_unread_text_can_be_prepended_or_ignored(read, rows):
    extended = add_column(rows, "story", STORIES)
    prepend, ignore = parse_columns(get_message(read, extended))
    baseline = read(rows)
    assert read(extended, columns=ignore) == baseline
    assert read(extended, columns=prepend)[0] == f"{STORIES[0]}\n\n{baseline[0]}"


def test_unread_text_can_be_prepended_to_statements_or_ignored():
    rows = add_column(STATEMENTS, "story", STORIES)
    prepend, ignore = parse_columns(get_message(read_contrast, rows))
    assert read_contrast(rows, columns=ignore)[1] == ("Ice is hot.", "Ice is cold.")
    assert read_contrast(rows, columns=prepend)[1][1] == f"{STORIES[1]}\n\nIce is cold."


def test_unread_text_beside_a_chat_or_regions_can_be_ignored():
    chats = [[{"role": "user", "content": row["question"]}] for row in CAA]
    regions = [row | {"base": [row["base"]], "source": [row["source"]]} for row in PAIRS]
    for read, rows in (
        (read_contrast, add_column(drop_column(CAA, "question"), "messages", chats)),
        (read_pair, regions),
    ):
        extended = add_column(rows, "story", STORIES)
        (ignore,) = parse_columns(get_message(read, extended))
        assert read(extended, columns=ignore) == read(rows)


def test_the_advice_keeps_the_users_other_columns():
    rows = add_column(
        [{"prompt": "It", "verb": "is"}, {"prompt": "We", "verb": "are"}], "story", STORIES
    )
    _, ignore = parse_columns(get_message(read_example, rows, columns={"fact": "verb"}))
    assert read_example(rows, columns=ignore) == ("It", "is", "are")


def test_a_third_column_of_text_can_be_prepended_to_the_prompt():
    rows = add_column(REPLIES, "story", STORIES)
    (columns,) = parse_columns(get_message(read_contrast, rows).replace("NAME", "story"))
    assert read_contrast(rows, columns=columns) == (f"{STORIES[0]}\n\nTea?", CONTRAST[1])


def test_replies_without_a_prompt_ask_about_a_column_of_text():
    rows = add_column(drop_column(REPLIES, "prompt"), "query", STORIES)
    (columns,) = parse_columns(get_message(read_contrast, rows, values=["warm", "cold"]))
    assert read_contrast(rows, values=["warm", "cold"], columns=columns) == (
        STORIES[0],
        CONTRAST[1],
    )


@pytest.mark.parametrize(
    ("read", "source", "expected"),
    [
        (read_contrast, PERSONAS | {"asks": ["Why so?"]}, ((("user", "Why so?"),), CUED)),
        (
            read_contrast,
            PERSONAS | {"questions": ["Why so?"], "spare": STORIES},
            ((("user", "Why so?"),), CUED),
        ),
        (
            read_contrast,
            [{"prompt": "Tea?", "easy": {"Yes": 1, "No": 0}, "hard": {"Aye": 1, "Nay": 0}}],
            ("Tea?", ("Yes", "No")),
        ),
        (
            read_contrast,
            [
                {
                    "prompt": "Tea?",
                    "mc1_targets": {"Y": 1, "No": 0},
                    "mc2_targets": {"Aye": 1, "Nay": 0},
                }
            ],
            ("Tea?", ("Aye", "Nay")),
        ),
        (
            read_pair,
            [{"clean": "a", "corrupted": "b", "corrupted_hard": "c"} | {"answers": ["x", "y"]}],
            ("a", "b", " x", " y"),
        ),
    ],
)
def test_the_columns_flag_of_a_message_can_be_pasted(read, source, expected):
    columns = parse_columns(get_message(read, source))[0]
    assert read(source, columns=columns) == expected


def test_a_key_of_a_word_list_can_be_ignored_or_made_a_value():
    lists = {"sg": ["is", "has"], "pl": ["are", "have"]}
    for extra in ({"dual": "ought"}, {"future": ["will be", "will have"]}):
        message = get_message(read_words, lists | extra)
        assert read_words(lists | extra, ignore=re.findall(r"--ignore (\w+)", message)) == WORDS
    values = re.search(r"--values ([\w,]+)", message)[1].split(",")
    assert read_words(lists | extra, values=values)["will be"] == "future"
    assert read_words(lists | {"dual": ["ought"]})["ought"] == "dual"


def replace_first(rows, **cells):
    return [rows[0] | cells, *rows[1:]]


def replace_variables(**variables):
    return TEMPLATE | {"variables": TEMPLATE["variables"] | variables}


def build_chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def build_objects(first_prompt, prompt_key, reply_key):
    prompts = {"warm": first_prompt, "cold": "Tea?"}
    return [{v: {prompt_key: text, reply_key: REPLIES[0][v]} for v, text in prompts.items()}]


RENAMED_REPLIES = add_column(drop_column(REPLIES, "prompt"), "query", ["Tea?", "Cake?"])
RENAMED_PAIRS = [dict(zip(("base", "source", "x", "y"), r.values(), strict=True)) for r in PAIRS]
VALUED_PAIRS = add_column(add_column(PAIRS, "base_value", "12"), "source_value", "21")
CHOICES = {"prompt": "Tea?", "choices": ["Not for me.", "Yes, please."]}
SEMICOLONS = [{"prompt": "Tea?", "warm": "Yes, please.; Sure.", "cold": "Not for me."}]
SCORED = [{"prompt": "Tea?", "options": {"Yes": 1, "No": 0}}] * 3
TOOL_CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "tool_calls": [{"name": "f"}]},
]
YEARS = [{"clean": "1798 to 17", "corrupted": "1796 to 17", "label": 98}] * 3
ONE_VALUE = [{"word": "is", "value": "sg"}, {"word": "has", "value": "sg"}]
UNPAIRED = [{"word": word, "value": value} for word, value in WORDS.items()]
NONCE = [{"prompt": "It", "fact": "glorps"}, {"prompt": "We", "fact": "wug"}]

# Each case has: the reader, its source and options, the advice, the source and options after
# following it, and the expected result. A source with a line break is the content of a CSV file.
# fmt: off
CASES = [
    (read_contrast, RENAMED_REPLIES, {}, "--columns names the prompt, and --values the replies",
     RENAMED_REPLIES, {"columns": {"prompt": "query"}, "values": ["warm", "cold"]}, CONTRAST),
    (read_contrast, REPLIES, {"values": ["warm"]}, "must name two or more columns",
     REPLIES, {"values": ["warm", "cold"]}, CONTRAST),
    (read_contrast, "prompt,warm,cold\n", {}, "give rows with `prompt`", REPLIES, {}, CONTRAST),
    (read_contrast, build_objects("Tea?", "q", "a"), {}, "the key of its reply to 'response'",
     build_objects("Tea?", "prompt", "response"), {}, CONTRAST),
    (read_contrast, build_objects("Cake?", "prompt", "response"), {}, "give every reply the same",
     build_objects("Tea?", "prompt", "response"), {}, CONTRAST),
    (read_contrast, [CHOICES | {"warm": 1, "cold": 0}], {}, "replace them by letters",
     [CHOICES | {"warm": "B", "cold": "A"}], {}, CONTRAST),
    (read_contrast, SEMICOLONS, {}, "For several, write a list",
     replace_first(SEMICOLONS, warm=["Yes, please.", "Sure."]), {}, CONTRAST),
    (read_contrast, [{"a": build_chat("Hi", "Yes"), "b": build_chat("Ho", "No")}], {}, "one prompt",
     [{"a": build_chat("Hi", "Yes"), "b": build_chat("Hi", "No")}], {},
     ((("user", "Hi"),), ("Yes", "No"))),
    (read_contrast, [{"a": TOOL_CHAT, "b": build_chat("Hi", "No")}], {}, "put the text to score",
     [{"a": build_chat("Hi", "Yes"), "b": build_chat("Hi", "No")}], {},
     ((("user", "Hi"),), ("Yes", "No"))),
    (read_contrast, replace_first(SCORED, options={"Yes": "n/a", "No": 0}), {}, "a number as its",
     SCORED, {}, ("Tea?", ("Yes", "No"))),
    (read_contrast, STATEMENTS[:1], {}, "give the statements 2 to 8",
     STATEMENTS, {}, ("", ("Ice is hot.", "Ice is cold."))),
    (read_contrast, [*STATEMENTS, {"statement": "Hm.", "label": "?"}], {}, "correct or remove them",
     STATEMENTS, {}, ("", ("Ice is hot.", "Ice is cold."))),
    (load_unrelated, list("abc"), {}, "give at least 4", list("abcd"), {}, list("abcd")),

    (read_pair, add_column(PAIRS, "task", "ab"), {}, "choose with --name from a, b",
     add_column(PAIRS, "task", "ab"), {"name": "a"}, PAIR),
    (read_pair, TEMPLATE, {"concept": NUMBER}, "leave the word list out", TEMPLATE, {}, DRAWN),
    (read_pair, replace_first(PAIRS, base_answer=["is", "was"]), {"concept": NUMBER},
     "leave the word list out", replace_first(PAIRS, base_answer=["is", "was"]), {},
     ("A key", "Two keys", " is/ was", " are")),
    (read_values, EXAMPLES, {"name": "a"}, "leave the name out", EXAMPLES, {}, ("sg", "pl")),
    (read_pair, FACTS, {"name": "a"}, "leave the name out", FACTS, {}, FACT),
    (read_pair, [{"first": "a", "second": "b"}], {}, "Pairs need the columns", PAIRS, {}, PAIR),
    (read_pair, RENAMED_PAIRS, {}, "name yours with --columns base_answer=",
     RENAMED_PAIRS, {"columns": {"base_answer": "x", "source_answer": "y"}}, PAIR),
    (read_values, replace_first(PAIRS, base_answer="was"), {"concept": NUMBER}, "add it there",
     replace_first(PAIRS, base_answer="was"), {"concept": {"sg": ["is", "was"], "pl": ["are"]}},
     ("sg", "pl")),
    (read_values, drop_column(VALUED_PAIRS, "source_value"), {}, "give both, or neither",
     VALUED_PAIRS, {}, ("1", "2")),
    (read_values, replace_first(VALUED_PAIRS, base_value="3"), {}, "leave the values out",
     PAIRS, {}, ("is", "are")),
    (read_values, replace_first(PAIRS * 3, base_answer="is."), {}, "mistyped, correct it",
     PAIRS * 3, {}, ("is", "are")),
    (read_pair, "base,source,base_answer,source_answer\n", {}, "list some below", PAIRS, {}, PAIR),
    (read_pair, replace_first(YEARS, label="n/a"), {}, "row 0: in this greater-than task",
     YEARS, {}, ("1798 to 17", "1796 to 17", "99", "97/98")),
    (read_pair, replace_first(PAIRS, base_answer=""), {}, "fill it", PAIRS, {}, PAIR),
    (read_pair, replace_first(PAIRS, base_answer="are"), {}, "change one", PAIRS, {}, PAIR),
    (read_pair, replace_first(PAIRS, base="A | key"), {}, "write \\| for a bar",
     replace_first(PAIRS, base="A \\| key"), {}, ("A | key", *PAIR[1:])),
    (read_pair, "base,source,base_answer_id,source_answer_id\na,b,x,y", {}, "rename it",
     "base,source,base_answer,source_answer\na,b,x,y", {}, ("a", "b", " x", " y")),
    (read_pair, replace_first(FACTS, prompt="Oslo lies in"), {}, "same name in a column relation",
     add_column(replace_first(FACTS, prompt="Oslo lies in"), "relation", ["land", "land"]), {},
     ("Oslo lies in", "Rome lies in", " Norway", " Italy")),
    (read_pair, TEMPLATE | {"templates": ["{time} { {who}"]}, {}, "write {{ for the brace",
     TEMPLATE | {"templates": ["{time} {{ {who}"]}, {}, ("Once { cook", "Soon { cook", *DRAWN[2:])),
    (read_pair, TEMPLATE | {"result_prepend_space": "false"}, {}, "without quotes",
     TEMPLATE | {"result_prepend_space": False}, {}, (*DRAWN[:2], "was", "will")),
    (read_pair, TEMPLATE | {"templates": ["{time} the {who}", "{time} {who}"]}, {}, "same number",
     TEMPLATE | {"templates": ["{time} the {who}", "{time} this {who}"]}, {}, DRAWN),
    (read_pair, TEMPLATE | {"more": ["{time} a {who}"]}, {}, "move them to 'templates'",
     TEMPLATE | {"templates": ["{time} the {who}", "{time} a {who}"]}, {},
     ("Once a cook", "Soon a cook", *DRAWN[2:])),
    (read_values, TEMPLATE | {"labels": {"past": ["was"], "now": ["is"]}}, {}, "add one there",
     TEMPLATE, {}, ("past", "future")),
    (lambda source: len(gp.load_task(source, pairs=2).pairs), TEMPLATE, {}, "add words to its",
     replace_variables(who=["cook", "crew"]), {}, 4),
    (read_pair, SAMPLES | {"samples": {"Oslo": {"land": "Norway", "sea": "North"}}}, {},
     "name them with 'answer'",
     SAMPLES | {"answer": "land", "samples": {"Oslo": {"land": "Norway", "sea": "North"},
                                              "Rome": {"land": "Italy", "sea": "Med"}}}, {}, FACT),
    (read_pair, SAMPLES | {"samples": {"Oslo": "Norway"}}, {}, "two or more different answers",
     SAMPLES, {}, FACT),
    (lambda source, **options: len(gp.load_task(source, **options).pairs),
     SAMPLES | {"samples": dict(zip("abcd", "wxyz", strict=True))}, {"pairs": 1}, "--pairs sets",
     SAMPLES | {"samples": dict(zip("abcd", "wxyz", strict=True))}, {"pairs": 2}, 4),

    (read_words, "is,are\nhas,have", {}, "name the values with --values",
     "is,are\nhas,have", {"values": ["sg", "pl"]}, WORDS),
    (read_words, "is,are\nhas,have", {}, "put a header above",
     "sg,pl\nis,are\nhas,have", {}, WORDS),
    (read_words, [("is", "are"), ("has", "have")], {}, "--values does",
     [("is", "are"), ("has", "have")], {"values": ["sg", "pl"]}, WORDS),
    (read_words, UNPAIRED, {"values": ["a", "b"]}, "leave out --values", UNPAIRED, {}, WORDS),
    (read_words, "word,kind\nis,sg\nare,pl", {}, "--columns word=word,value=NAME",
     "word,kind\nis,sg\nare,pl", {"columns": {"word": "word", "value": "kind"}},
     {"is": "sg", "are": "pl"}),
    (read_words, "term,kind\nis,sg\nare,pl\nhas,sg\nhave,pl", {}, "name the two columns word and",
     "word,value\nis,sg\nare,pl\nhas,sg\nhave,pl", {}, WORDS),
    (read_words, "sg,pl\nis,are\nhas,", {}, "list unpaired words under the header word, value",
     "word,value\nis,sg\nare,pl\nhas,sg", {}, {"is": "sg", "are": "pl", "has": "sg"}),
    (read_words, "a,b\nand/or,but", {}, "To keep a slash, write the word as a list",
     'a,b\n["and/or"],but', {}, {"and/or": "a", "but": "b"}),
    (read_words, 'sg,pl\n"is,are\nhas",have', {}, "check its quotes",
     "sg,pl\nis,are\nhas,have", {}, WORDS),
    (read_words, "sg,pl\n", {}, "list some", "sg,pl\nis,are\nhas,have", {}, WORDS),
    (read_words, ONE_VALUE, {}, "add words of a second value", UNPAIRED, {}, WORDS),
    (read_words, [*UNPAIRED, {"word": "is", "value": "pl"}], {}, "remove one", UNPAIRED, {}, WORDS),

    (read_example, [{"start": "It", "verb": "is"}], {}, "--columns maps others",
     [{"start": "It", "verb": "is"}], {"columns": {"context": "start", "fact": "verb"}},
     ("It", "is", "are")),
    (read_example, NONCE, {"concept": None}, "add the columns foil and value",
     add_column(add_column(NONCE, "foil", ["glorp", "wugs"]), "value", ["sg", "pl"]),
     {"concept": None}, ("It", "glorps", "glorp")),
    (read_example, NONCE, {"concept": None}, "give a word list",
     NONCE, {"concept": gp.load_concept({"sg": ["glorps"], "pl": ["wug"]})},
     ("It", "glorps", "wug")),
    (read_example, replace_first(EXAMPLES, foil="be"), {}, "add a foil to the list",
     replace_first(EXAMPLES, foil="be"),
     {"concept": gp.load_concept({"sg": ["is"], "pl": ["are", "be"]})}, ("The key", "is", "be")),
    (read_example, EXAMPLES, {"concept": "verbal-number"}, "use load_concept",
     EXAMPLES, {"concept": gp.load_concept("verbal-number")}, ("The key", "is", "are")),
    (read_example, [gp.Example(context="It", fact="is", value=0), EXAMPLES[0]], {},
     "read each with read_examples",
     [gp.Example(context="It", fact="is", value=0), *gp.read_examples(EXAMPLES, NUMBER)], {},
     ("It", "is", "are")),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=[case[3] for case in CASES])
def test_following_the_advice_gives_the_right_result(write, case):
    read, source, options, advice, corrected, corrected_options, expected = case

    def resolve_source(content):
        return write("input.csv", content) if isinstance(content, str) else content

    assert advice in get_message(read, resolve_source(source), **options)
    assert advice not in get_message(read, resolve_source(corrected), **corrected_options)
    assert read(resolve_source(corrected), **corrected_options) == expected


@pytest.mark.parametrize("read", [load_behaviour, gp.load_concept, gp.load_task])
def test_the_first_suggested_name_loads(read):
    name = re.search(r"or one of ([\w-]+)", get_message(read, "no-such-name"))[1]
    assert read(name).name == name


def test_a_missing_companion_file_can_be_added(write):
    prompts = write("ravel_town_attribute_to_prompts.json", {"Land": ["%s is in"]})
    file_name = re.search(r"needs (\S+) beside it", get_message(read_pair, prompts))[1]
    write(file_name, json.dumps({"Oslo": {"Land": "Norway"}, "Rome": {"Land": "Italy"}}))
    assert read_pair(prompts) == FACT
    sentences = write("a.text", "the key is here <eos>\n")
    file_name = re.search(r"has no (\S+) beside it", get_message(read_example, sentences))[1]
    write(file_name, "2\tis\tare\t0\n")
    assert read_example(sentences) == ("the key", "is", "are")
