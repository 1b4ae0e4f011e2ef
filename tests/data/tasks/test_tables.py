"""Tables of pairs with their own answers, in our layout and in the field's."""

import copy
import json

import pytest

import geoprobe as gp
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.tasks.answers import Listed, members_of
from geoprobe.data.tasks.splitting import split, units

pytestmark = pytest.mark.filterwarnings("error::geoprobe.Notice")
HEADER = "base,source,base_answer,source_answer"
ROWS = [
    ("Rome is in", "Oslo is in", "Italy", "Norway"),
    ("Lima is in", "Goa is in", "Peru", "India"),
]
WANTED = [(base, source, f" {right}", f" {wrong}") for base, source, right, wrong in ROWS]


def table(header, rows=ROWS):
    return "\n".join([header, *map(",".join, rows)])


def contents(task):
    return [(pair.base.text, pair.source.text, *pair.answers) for pair in task.pairs]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", table(HEADER)),
        ("t.csv", table("Base,Source,Base Answer,Source Answer")),
        (
            "t.csv",
            table(
                "clean,corrupted,land,corrupted_land,land_idx,corrupted_land_idx",
                [(*row, "1", "2") for row in ROWS],
            ),
        ),
        (
            "t.json",
            {
                "word_idxs": {"end": 2},
                "prompts": [
                    {"clean": b, "corrupt": s, "answers": [right], "wrong_answers": [wrong]}
                    for b, s, right, wrong in WANTED
                ],
            },
        ),
        (
            "t.json",
            "\n".join(
                json.dumps(
                    {"clean_prefix": b, "patch_prefix": s, "clean_answer": x, "patch_answer": y}
                )
                for b, s, x, y in WANTED
            ),
        ),
    ],
    ids=["ours", "ours with spaces", "hanna", "auto-circuit", "feature-circuits"],
)
def test_a_known_layout_needs_no_columns_and_gets_no_values(write, name, content):
    task = gp.load_task(write(name, content))
    assert contents(task) == WANTED
    assert task.values == () and task.pairs[0].base.value == "" and task.has_concept


def test_nested_rows_take_columns(write):
    rows = [dict(zip("abxy", row, strict=True)) for row in ROWS]
    columns = dict(zip(HEADER.split(","), "abxy", strict=True))
    file = write("t.json", {"note": "mine", "rows": rows})
    with pytest.warns(gp.Notice, match=r"ignored the key\(s\) note"):
        assert contents(gp.load_task(file, columns=columns)) == WANTED


def test_the_source_that_exchanges_the_answers_is_preferred(write):
    file = write("t.csv", "clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\na,b,c,7,9")
    with pytest.warns(gp.Notice, match="source=corrupted"):
        assert contents(gp.load_task(file)) == [("a", "c", Listed([7]), Listed([9]))]
    with pytest.warns(gp.Notice, match=r"ignored the column\(s\) corrupted_hard"):
        assert gp.load_task(file, columns={"source": "corrupted"}).pairs[0].source.text == "b"


@pytest.mark.parametrize(
    ("names", "ours", "member"),
    [(("x_idx", "y_idx"), "", 7), (("x", "y"), "_idx", 7), (("x", "y"), "", " 7")],
)
def test_numbers_are_token_ids_only_if_a_column_says_so(write, names, ours, member):
    columns = {f"base_answer{ours}": names[0], f"source_answer{ours}": names[1]}
    task = gp.load_task(write("t.csv", f"base,source,{','.join(names)}\na,b,7,9"), columns=columns)
    assert members_of(task.pairs[0].base.answer) == (member,)


def test_token_ids_may_end_in_a_point(write):
    file = write("t.csv", "base,source,base_answer_idx,source_answer_idx\na,b,7.0,9.0")
    assert gp.load_task(file).pairs[0].answers == (Listed([7]), Listed([9]))


def test_a_cell_may_hold_a_set_of_words(write):
    task = gp.load_task(write("t.csv", f'{HEADER}\na,b,"[""x"", ""y""]","[1, 2, 3, 4]"'))
    base_answer, source_answer = task.pairs[0].answers
    assert (base_answer.members, source_answer.members) == ((" x", " y"), (" 1", " 2", " 3", " 4"))
    assert task.values == () and not task.has_concept
    assert copy.deepcopy(source_answer) == source_answer != Listed([" 1", " 2", " 5", " 4"])


def test_a_bar_can_be_kept(write):
    rows = "{0}\nFilm: fine {1} Mood:,Film: dull {1} Mood:,good,bad"
    with pytest.warns(gp.Notice, match=r"Write \\\|"):
        gp.load_task(write("t.csv", rows.format(HEADER, "|")))
    kept = gp.load_task(write("t.csv", rows.format(HEADER, r"\|")))
    both = gp.load_task(write("t.csv", f"{HEADER}\nA \\| | cat,A \\| | cats,is,are"))
    assert kept.pairs[0].base.text == "Film: fine | Mood:"
    assert both.pairs[0].base.spans == ("A |", " cat")


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.jsonl"])
def test_no_break_spaces_read_as_plain_ones(write, name):
    rows = [json.dumps(dict(zip(HEADER.split(","), row, strict=True))) for row in ROWS]
    text = {"t.csv": table(HEADER), "t.json": f"[{', '.join(rows)}]", "t.jsonl": "\n".join(rows)}
    with pytest.warns(gp.Notice, match="no-break spaces"):
        assert contents(gp.load_task(write(name, text[name].replace(" ", "\xa0")))) == WANTED


def test_no_break_spaces_that_json_escapes_are_kept_and_named(write):
    row = dict(zip(HEADER.split(","), ("Oui\xa0!", "Non\xa0!", "x", "y"), strict=True))
    with pytest.warns(gp.Notice, match="2 sentences .* have no-break spaces"):
        assert gp.load_task(write("t.json", [row])).pairs[0].base.text == "Oui\xa0!"


def test_a_table_of_two_tasks_needs_a_name(write):
    file = write("t.csv", table(f"{HEADER},task", [(*ROWS[0], "one"), (*ROWS[1], "two")]))
    with pytest.raises(gp.InputError, match="--name from one, two"):
        gp.load_task(file)
    assert contents(gp.load_task(file, "two")) == WANTED[1:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("clean,corrupted\na,b", "no answers for them. Add the columns base_answer"),
        ("clean,corrupted,correct_idx\na,b,32", "no answers for one side"),
        (f"{HEADER},base_value\na,b,x,y,sg", "base_value but no source_value"),
        ("base,source,base_answer_idx,source_answer_idx\na,b,7,he", "line 2.*no token id"),
        (f'{HEADER}\na,b,"[""x"", y]",z', "line 2.*no valid list"),
        (f'{HEADER}\na,b,"[""x"", ""y""]",y', "line 2.*same answer"),
    ],
)
def test_a_fault_is_named(write, content, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.load_task(write("t.csv", content))


def test_a_constant_column_of_a_word_list_is_no_value(write):
    with pytest.warns(gp.Notice, match="tag.*never vary"):
        concept = load_concept(write("w.csv", "tag,one,many\n-,ox,oxen\n-,elk,elks\n-,bee,bees"))
    assert concept.values == ("one", "many")


def test_shared_sources_do_not_tie_open_pairs_into_one_unit(write):
    chain = [(f"city {i}", f"city {i + 1}", f"land{i}", f"land{i + 1}") for i in range(30)]
    mirrored = [("a", "b", "x", "y"), ("b", "a", "y", "x")]
    task = gp.load_task(write("t.csv", table(HEADER, chain + mirrored)))
    assert units(task).tolist() == [*range(30), 30, 30]
    with pytest.warns(gp.Notice, match="Left out"):
        train, test = split(task, None, 1000, 0)
    assert len(train.pairs) >= 5 and len(test.pairs) >= 5


@pytest.mark.parametrize("column", ["label", "correct_idx", "answer"])
def test_greater_than_is_recognised_by_its_years(write, column):
    rows = [
        ("From 1596 to 15", "From 1501 to 15", "96"),
        ("From 1807 to 18", "From 1804 to 18", "7"),
    ]
    with pytest.warns(gp.Notice, match=f"greater-than, with the years after {column}"):
        first, second = gp.load_task(write("t.csv", table(f"clean,corrupted,{column}", rows))).pairs
    assert members_of(first.answers[0]) == ("97", "98", "99")
    assert members_of(first.answers[1]) == tuple(f"{year:02}" for year in range(2, 97))
    assert members_of(second.answers[0])[0] == "08"
    assert members_of(second.answers[1]) == ("05", "06", "07")


def test_a_label_that_is_not_the_start_year_gives_no_answers(write):
    with pytest.raises(gp.InputError, match="no answers for them"):
        gp.load_task(write("t.csv", "clean,corrupted,label\nFrom 1596 to 15,From 1501 to 15,1"))


def test_a_list_of_two_answers_has_the_bases_and_the_sources():
    rows = [{"clean": b, "corrupted": s, "answers": [x, y]} for b, s, x, y in WANTED]
    with pytest.warns(gp.Notice, match="first item of answers as the base's"):
        assert contents(gp.load_task({"items": rows})) == WANTED


@pytest.mark.parametrize(
    ("answers", "mistyped"),
    [
        ([("is", "are")] * 5, ("is.", "are")),
        ([("oui", "non"), ("non", "bof"), ("bof", "oui")] * 2, ("oiu", "non")),
        ([("is", "are"), ("has", "have"), ("was", "were"), ("does", "do")], ("goes", "og")),
    ],
)
def test_the_row_that_alone_makes_the_answers_open_is_named(write, answers, mistyped):
    rows = [(f"a {i}", f"b {i}", *pair) for i, pair in enumerate([answers[0], mistyped, *answers])]
    with pytest.warns(gp.Notice, match=f"only because of 1 of .* rows: line 3 .'{mistyped[0]}'"):
        assert gp.load_task(write("t.csv", table(HEADER, rows))).values == ()
