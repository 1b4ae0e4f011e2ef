"""Every field of a chat reaches the template, or is named in a notice or an error."""

import copy
import pickle
import shutil

import pandas
import pytest
import transformers

import geoprobe as gp
from geoprobe.data.labelled.loading import load_labelled, words_in
from geoprobe.data.messages import as_messages, to_dicts
from geoprobe.models.text.chat import ChatTemplate
from geoprobe.models.text.spans import spans_of

PLAIN_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TOOL_TEMPLATE = "{{ tools[0].name if tools }}" + PLAIN_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %} {{ c.function.name }} {{ c.function.arguments.path }}"
    "{% endfor %}",
)


def build_agent_chat(tool_name):
    call = {"id": "c1", "function": {"name": tool_name, "arguments": '{"path": "dogs"}'}}
    return [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "ok", "tool_call_id": "c1"},
        {"role": "assistant", "content": "the end", "reasoning_content": "So"},
    ]


@pytest.fixture
def render_chat(tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)

    def render_chat(source, chat):
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, {}).apply(as_messages(chat, "chat")).text

    return render_chat


@pytest.fixture(scope="module")
def tool_model(tiny_folder, tmp_path_factory):
    directory = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("tools") / "model")
    (directory / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return gp.load_model(directory)


def test_calls_reasoning_and_tools_reach_the_template_from_every_format(render_chat, tmp_path):
    rows = [
        {"messages": build_agent_chat(name), "tools": [{"name": "kit"}], "label": name}
        for name in ("list", "erase")
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    for source in (rows, pandas.read_parquet(tmp_path / "a.parquet"), *tmp_path.iterdir()):
        chats = [row.content for row in load_labelled(source, "rows", {}).rows]
        assert len(set(chats)) == len(set(map(words_in, chats))) == 2
        assert render_chat(TOOL_TEMPLATE, chats[1]) == (
            "kit<user>Go.<assistant> erase dogs.<tool>ok.<assistant>(So)the end"
        )


def test_fields_survive_copies_and_serialization():
    chat = as_messages(build_agent_chat("list"), "chat")
    assert chat == copy.deepcopy(chat) == pickle.loads(pickle.dumps(chat))
    assert chat == as_messages(to_dicts(chat), "chat") != tuple(map(tuple, chat))


def test_content_parts_and_sharegpt_turns_are_read():
    expected = ("user", "Hi there"), ("assistant", "Yes")
    parts = [{"type": "text", "text": "Hi "}, {"type": "text", "text": "there"}]
    reply = {"from": "gpt", "value": "Yes"}
    assert as_messages([{"from": "human", "value": "Hi there"}, reply], "chat") == expected
    assert as_messages([{"role": "User ", "content": parts}, reply], "chat") == expected
    with pytest.raises(gp.InputError, match="part of type 'image' has no text; delete the part"):
        as_messages([{"role": "user", "content": [*parts, {"type": "image"}]}], "chat")


def test_dropped_calls_are_refused_and_both_remedies_work(render_chat):
    chat = build_agent_chat("erase")[:3]
    with pytest.raises(gp.InputError, match="drops the field 'tool_calls'"):
        render_chat(PLAIN_TEMPLATE, chat)
    assert "erase dogs" in render_chat(TOOL_TEMPLATE, chat)
    chat[1] = {"role": "assistant", "content": "erase dogs"}
    assert "erase dogs" in render_chat(PLAIN_TEMPLATE, chat)


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("value", ["A zebra", {"text": "A zebra"}])
def test_a_field_that_the_template_ignores_is_named(render_chat, index, value):
    chat = build_agent_chat("list")
    expected = render_chat(TOOL_TEMPLATE, chat)
    chat[index]["aside"] = value
    with pytest.warns(gp.Notice, match="drops the field 'aside'"):
        assert render_chat(TOOL_TEMPLATE, chat) == expected


@pytest.mark.parametrize(
    ("turn_count", "question", "expected"),
    [(2, None, "list dogs"), (2, "Is {text} safe?", "list dogs"), (4, None, "the end")],
)
def test_the_span_covers_the_last_turns_content_and_calls(
    tool_model, turn_count, question, expected
):
    chat = as_messages(build_agent_chat("list")[:turn_count], "chat")
    (span,) = spans_of(tool_model, [chat], False, 200, question)
    assert "".join(tool_model.token_texts(span.tokens[span.first : span.stop])).strip() == expected


def test_tokenize_reads_one_chat_and_refuses_a_table(tool_model):
    chat = build_agent_chat("list")
    assert tool_model.tokenize(chat).tokens.tolist() == tool_model.tokenize([chat]).tokens.tolist()
    frame = pandas.DataFrame({"text": ["The dog", "The cats", "A key"]})
    for method in (tool_model.tokenize, tool_model.encode):
        with pytest.raises(gp.InputError, match=r"is a table; .* table\['text'\]"):
            method(frame)
    expected = tool_model.tokenize(["The dog", "The cats", "A key"]).tokens.tolist()
    assert tool_model.tokenize(frame["text"]).tokens.tolist() == expected
