"""Tables of facts, in which each row has its own prompt."""

import pytest

import geoprobe as gp
from geoprobe.core.errors import collect_notices
from geoprobe.data.tasks.answers import members_of
from geoprobe.data.tasks.splitting import split

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

ANSWERS = {f"Town{index}": f"Land{index % 7}" for index in range(30)}
ANSWERS |= {f"Phone{index}": f"Firm{index % 5}" for index in range(20)}
TEMPLATES = {"Town": "The city of {} lies in", "Phone": "{} is made by"}


def build_rows(answer_column="attribute"):
    rows = []
    for index, (subject, answer) in enumerate(ANSWERS.items()):
        relation = subject.rstrip("0123456789")
        template = TEMPLATES[relation]
        row = {"known_id": index, "subject": subject, answer_column: answer, "template": template}
        rows.append(row | {"prompt": template.format(subject), "relation_id": relation})
    return rows


@pytest.mark.parametrize("answer_column", ["attribute", "answer"])
@pytest.mark.parametrize("dropped", [(), ("prompt",), ("template", "relation_id")])
def test_a_source_is_the_same_prompt_about_another_subject_of_the_relation(answer_column, dropped):
    rows = [{k: v for k, v in row.items() if k not in dropped} for row in build_rows(answer_column)]
    task = gp.load_task(rows)
    assert task.values == () and task.regions[task.carriers[0]] == "subject"
    assert sorted(pair.base.subject for pair in task.pairs) == sorted(ANSWERS)
    for pair in task.pairs:
        template = TEMPLATES[pair.base.subject.rstrip("0123456789")]
        assert pair.base.subject[0] == pair.source.subject[0]
        for sentence, answer in zip(pair.sentences, pair.answers, strict=True):
            assert sentence.text == template.format(sentence.subject)
            assert sentence.spans[1].strip() == sentence.subject
            assert answer == f" {ANSWERS[sentence.subject]}"


def test_no_subject_is_in_both_splits():
    splits = split(gp.load_task(build_rows()), None, 1000, 0)
    train, test = ({s.subject for pair in each.pairs for s in pair.sentences} for each in splits)
    assert train.isdisjoint(test) and len(test) >= 6 and len(train) >= 30


def test_unusable_facts_are_counted():
    rows = build_rows()[:2]
    rows += [rows[0] | {"subject": "Atlantis"}, rows[1] | {"relation_id": "alone"}]
    with collect_notices() as notices:
        assert len(gp.load_task(rows).pairs) == 2
    assert "1 of 4 facts that have no answer, or whose prompt lacks the subject" in str(notices)
    assert "left out 1 facts, since no fact of the same relation" in str(notices)


def test_a_repeated_prompt_has_the_set_of_its_answers():
    rows = build_rows()[:2]
    task = gp.load_task([*rows, rows[0] | {"attribute": "Landia"}])
    answers = {pair.base.subject: members_of(pair.base.answer) for pair in task.pairs}
    assert answers == {"Town0": (" Land0", " Landia"), "Town1": (" Land1",)}


def test_examples_with_a_subject_column_stay_examples():
    rows = [
        {"prompt": "The key", "answer": "is", "subject": "key"},
        {"prompt": "The dogs", "answer": "are", "subject": "dogs"},
    ]
    assert gp.load_task(rows).values == ("sg", "pl")
