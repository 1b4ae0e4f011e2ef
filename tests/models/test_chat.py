"""Small templates with the habits of published ones."""

import html
import re
import shlex
import shutil

import pytest
import tokenizers
import transformers

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.data import splits
from geoprobe.models.text.chat import ChatTemplate
from geoprobe.studies.common.text.formatting import format_example, format_task
from geoprobe.studies.contrast.cached_model import ReplyGenerator
from geoprobe.studies.probe.contexts.leaks import drop_leaking_lines
from tests import tiny

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}"


def prompting(ending):
    return TURNS + "{% if add_generation_prompt %}<assistant>" + ending + "{% endif %}"


SWITCHED = prompting("{% if enable_thinking is false %}<think></think>{% endif %}")
OPENS = prompting("<think>\n")
EXPECTS = prompting("").replace("m.content", "m.content.split('</think>')[-1]")
CHANNELS = prompting("").replace(">{{ m.c", ">{{ '<final>' * (m.role == 'assistant') }}{{ m.c")
DATED = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}\n"
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q] "
    "{{ 'Be kind. ' if loop.last and messages[0].role != 'system' }}"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[the end]{% else %} {{ m.content }}.{% endif %}{% endfor %}"
)
ASKED = (("user", "Hi"),)


@pytest.fixture
def tokenizer(tiny_folder):
    return transformers.AutoTokenizer.from_pretrained(tiny_folder)


@pytest.fixture
def template(tokenizer):
    def make(source, **options):
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, options)

    return make


@pytest.fixture
def folder_with(tiny_folder, tmp_path):
    def make(source):
        shutil.copytree(tiny_folder, tmp_path / "model")
        (tmp_path / "model/chat_template.jinja").write_text(source)
        return tmp_path / "model"

    return make


@pytest.mark.filterwarnings("error::geoprobe.Notice")
@pytest.mark.parametrize(
    ("source", "begun", "ending"),
    [
        (SWITCHED, "", "<think></think>"),
        (SWITCHED, "It", "<think></think>It"),
        (SWITCHED, "<think>Hm</think>It", "<think>Hm</think>It"),
        (OPENS, "", "<think>\n\n</think>\n\n"),
        (OPENS, "Hm</think>It", "<think>\nHm</think>It"),
        (EXPECTS, "<think></think>", "<think></think>"),
        (CHANNELS, "", "<final>"),
        ({"default": SWITCHED, "tool_use": OPENS}, "", "<think></think>"),
    ],
)
def test_the_next_word_is_the_replys(template, source, begun, ending):
    prompt = template(source).apply((*ASKED, ("assistant", begun)))
    assert prompt.text == "<user>Hi.<assistant>" + ending and prompt.ending == prompt.text[8:]


@pytest.mark.parametrize(
    ("source", "thinking", "ending"),
    [(SWITCHED, True, ""), (OPENS, True, "<think>\n"), (EXPECTS, False, "")],
)
def test_a_reply_that_is_out_of_reach_is_told_of(template, source, thinking, ending):
    with pytest.warns(gp.Notice, match="not the reply's first"):
        prompt = template(source, enable_thinking=thinking).apply(ASKED)
    assert prompt.text == "<user>Hi.<assistant>" + ending


def test_the_fingerprint_changes_with_the_source(template):
    assert template(TURNS).fingerprint == template(TURNS).fingerprint != template(OPENS).fingerprint


def test_the_date_is_fixed_and_can_be_chosen(template):
    assert template(DATED + TURNS).apply(ASKED).text.startswith("26 Jul 2024\n<user>Hi")
    assert template(DATED + TURNS, date="2001-02-03").apply(ASKED).text.startswith("03 Feb 2001")
    assert template(DATED + TURNS).options == {"date": "2024-07-26"} and not template(TURNS).options


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_thinkng": False}, "reads the option 'enable_thinkng'"),
        ({"enable_thinking": "false"}, "true or false"),
        ({"date": "today"}, "must be like"),
        ({"date": print}, "JSON object"),
        ({"messages": []}, "refuses"),
    ],
)
def test_a_wrong_option_is_refused(template, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        template(DATED + SWITCHED, **options).apply(ASKED)


def test_a_moved_system_message_stays_and_so_does_the_replys_space(template):
    chat = (("system", "Rhyme."), ("user", "A"), ("assistant", "B"), ("user", "C"))
    text = "[Q] A[the end] B.[Q] Rhyme. C[the end] "
    assert template(MOVES_SYSTEM).apply(chat)[:2] == (text, True)
    assert template(MOVES_SYSTEM).apply((*chat, ("assistant", "It"))).text == text + "It"


def test_regions_and_leaks_survive_a_template_that_reorders(folder_with, number):
    model = gp.load_model(folder_with(MOVES_SYSTEM))
    row = dict(base="the | end", source="the | ends", base_answer="is", source_answer="are")
    (pair,) = format_task(model, gp.load_task([row]), True, None).pairs
    assert pair.base.spans == ("[Q] Be kind. the", " end", "[the end] ")

    plain = gp.Example(context="The cat", fact="is", value=0)
    chat = format_example(model, plain, True, None)
    assert splits.find_group_ids([plain, chat]).tolist() == [0, 0]
    with pytest.warns(gp.Notice, match="Left out 1 of 2"):
        assert drop_leaking_lines(["The cat is", "A cat is"], [chat], number) == ["A cat is"]


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
@pytest.mark.slow
def test_a_result_keeps_its_options_for_the_report_the_cache_and_steering(
    folder_with, inputs, number, tmp_path, monkeypatch
):
    folder, seen = folder_with(DATED + SWITCHED), []
    rows = [f"{context}\t{fact}" for context, fact, *_ in tiny.sentences(60, 4)]
    (tmp_path / "a.tsv").write_text("\n".join(["context\tfact", *rows]))

    def probe(**options):
        model = gp.load_model(folder, template_options=options)
        return model, gp.probe(model, number, tmp_path / "a.tsv", methods=["leace"], chat=True)

    (usual, first), (_, run) = probe(), probe(date="2001-02-03")
    assert first.examples[0]["context"].startswith("26 Jul 2024")
    assert run.examples[0]["context"].startswith("03 Feb 2001")
    run.save(tmp_path / "a")
    page = (tmp_path / "a/report.html").read_text()
    command = html.unescape(re.search("<pre>(geoprobe .*)</pre>", page)[1])
    assert main([*shlex.split(command)[1:], f"--out={tmp_path}/b"]) == 0
    options = gp.load_run(tmp_path / "b").settings["model"]["template_options"]
    assert options == {"enable_thinking": False, "date": "2001-02-03"}

    with pytest.warns(gp.Notice, match="had the options"):
        gp.steer(usual, run, None, "Hi", max_tokens=1)
    generate = type(usual).generate
    monkeypatch.setattr(type(usual), "generate", lambda *a: seen.extend(a[2]) or generate(*a))
    steer = ["steer", f"--run={tmp_path}/a", "--value=pl", "--count=1", "--max-tokens=1"]
    assert main(steer) == 0 and seen and all(text.startswith("03 Feb 2001") for text in seen)
    assert main([*steer, "--template-options=date=1"]) != 0


def test_a_template_that_drops_a_turn_is_refused_and_a_refusal_has_no_marker(template):
    chat = (("system", "Be kind."), *ASKED)
    with pytest.raises(gp.InputError, match="drops the system turn"):
        template(prompting("").replace("messages", "messages if m.role != 'system'")).apply(chat)
    refusing = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    with pytest.raises(gp.InputError, match=r"turns system, user: No system role\Z"):
        template(refusing + prompting("")).apply(chat)


def test_a_replys_tokens_are_those_of_the_whole_chat_where_the_tokenizer_adds_a_space(tmp_path):
    """As in Phi-3: a marker swallows the line break, and the text after it starts with a space."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    core.normalizer = tokenizers.normalizers.Sequence(steps)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    core.decoder = tokenizers.decoders.Replace("▁", " ")
    markers = [
        tokenizers.AddedToken(f"<{role}>", rstrip=True, special=True, normalized=False)
        for role in ("user", "assistant")
    ]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", *markers], show_progress=False)
    core.train_from_iterator([*tiny.texts(50, 0), "the Yes No Hi\nYes\nNo\nthe (1"] * 9, trainer)
    source = prompting("\n").replace(">{{ m.c", ">\n{{ m.c")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", chat_template=source
    )
    tokenizer.save_pretrained(tmp_path)
    tiny.random_model(len(tokenizer), "Llama").save_pretrained(tmp_path)
    model = gp.load_model(tmp_path)
    prompt = model.prompt(ASKED)
    whole, start = model.tokenizer.plain([prompt.text + "Yes", prompt.text])
    assert tokenizer.convert_ids_to_tokens(whole[len(start) :]) == ["▁Yes"]
    generator = ReplyGenerator(model, [0], chat=True, cache=False)
    assert generator.tokenize_replies("Hi", ["Yes"]) == [whole[len(start) :]]
    example = format_example(model, gp.Example(context="Hi", fact="Yes", value=0), True, None)
    assert model.tokenizer.words([example.fact], example.space) == [whole[len(start) :]]
    task = format_task(model, gp.load_task("number", pairs=3), True, None)
    assert all(answer.startswith(" ") for pair in task.pairs for answer in pair.answers)
