"""Rows as the model will see them: in its chat template, and with their true spacing.

`chat` makes a plain context the user's turn, and `space` overrules the spacing of every answer.
"""

import dataclasses
from collections.abc import Sequence

from geoprobe.core.errors import InputError, notify
from geoprobe.data.corpora.example import Example
from geoprobe.data.messages import as_chat
from geoprobe.data.spacing import space_after
from geoprobe.data.tasks.answers import Listed, members_of, spaced_answer
from geoprobe.data.tasks.task import Pair, Sentence, Task, pair_of
from geoprobe.models.model import Model
from geoprobe.studies.common.pairs.regions import REPLY


def format_example(model: Model, example: Example, chat: bool, space: bool | None) -> Example:
    """Formats `example` for the model: in the chat template if needed, and with its spacing.

    A chat keeps its messages, so that its plain words can be recognised in other rows.
    """
    context = example.context
    messages = example.messages
    default_space = example.space
    if messages or chat:
        messages = as_chat(messages, context)
        context, default_space, _ = model.prompt(messages)
    elif default_space is None:
        default_space = space_after(context, example.fact)
    space = default_space if space is None else space
    return dataclasses.replace(example, context=context, messages=messages, space=space)


def infer_spacing(examples: Sequence[Example], space: bool | None) -> bool | None:
    """Returns `space` if given, False if most examples have no space, and otherwise None."""
    if space is None and 2 * sum(example.space is False for example in examples) > len(examples):
        return False
    return space


def _apply_chat_template(model: Model, sentence: Sentence) -> tuple[tuple[str, ...], bool | None]:
    """Returns the sentence's regions in the template, and whether a space precedes the answer.

    The template's prefix joins the first non-empty region, and its suffix is one more region. The
    sentence is located from the end, since a template may put other turns before it.
    """
    plain_text = sentence.text.strip()
    spans = list(sentence.written)
    text, space, suffix = model.prompt(as_chat(sentence.messages, plain_text))
    if len(spans) == 1:
        return (text,), space
    if not text.endswith(plain_text + suffix):
        raise InputError(f"The chat template changes {plain_text!r:.60}, so its regions are lost.")
    nonempty = [index for index, span in enumerate(spans) if span.strip()]
    spans[nonempty[-1]] = spans[nonempty[-1]].rstrip()
    spans[nonempty[0]] = text.removesuffix(plain_text + suffix) + spans[nonempty[0]].lstrip()
    trimmed = [span if nonempty[0] <= i <= nonempty[-1] else "" for i, span in enumerate(spans)]
    by_region = sorted(zip(sentence.regions_in_text, trimmed, strict=True))
    return (*(span for _, span in by_region), suffix), space


def _decode_token_answers(model: Model, task: Task) -> Task:
    """Gives answers that are token ids the model's text for them, and renames values to match."""
    texts: dict[str, str] = {}
    for answer in dict.fromkeys(s.answer for pair in task.pairs for s in pair.sentences):
        if ids := [member for member in members_of(answer) if isinstance(member, int)]:
            words = model.tokenizer.decode_after_word([[token] for token in ids])
            for token, word in zip(ids, words, strict=True):
                if not (word and model.tokenizer.is_one_token([token])):
                    raise InputError(
                        f"{model.name} has no word with the token id {token}; use the model that "
                        "the task's ids are from, or give the answers as words."
                    )
            texts[answer] = Listed(ids, words[0] if len(ids) == 1 else str(Listed(words)))
    if not texts:
        return task
    first = next(iter(texts.values()))
    notify(
        f"The answers are read as token ids of {model.name}, to which "
        f"{str(Listed(members_of(first)))} is {first!r}."
    )
    names = {str(answer): text.strip() for answer, text in texts.items()}
    if len(set(names.values()) - {""}) < len(names):
        names = {}

    def decode_sentence(sentence: Sentence) -> Sentence:
        answer = texts.get(sentence.answer, sentence.answer)
        return sentence._replace(answer=answer, value=names.get(sentence.value, sentence.value))

    return dataclasses.replace(
        task,
        values=tuple(names.get(value, value) for value in task.values),
        pairs=tuple(pair_of(*map(decode_sentence, pair.sentences)) for pair in task.pairs),
        words={texts.get(word, word): names.get(name, name) for word, name in task.words.items()},
    )


def format_task(model: Model, task: Task, chat: bool, space: bool | None) -> Task:
    """Formats `task` for the model: in the chat template if needed, and with its spacing.

    If one sentence of the task is a chat, all become chats.
    """
    task = _decode_token_answers(model, task)
    chat = chat or any(pair.base.messages for pair in task.pairs)
    if not chat and space is None:
        return task

    def format_sentence(sentence: Sentence) -> tuple[Sentence, bool | None]:
        spans, spacing = _apply_chat_template(model, sentence) if chat else (sentence.spans, None)
        spacing = spacing if space is None else space
        answer = spaced_answer(sentence.answer, spacing)
        return sentence._replace(spans=spans, answer=answer, messages=()), spacing

    pairs = []
    for pair in task.pairs:
        base, spacing = format_sentence(pair.base)
        forms = {value: spaced_answer(form, spacing) for value, form in pair.forms.items()}
        source = format_sentence(pair.source)[0] if pair.source else None
        pairs.append(Pair(base, source, forms))
    answers = {s.answer: s.value for pair in pairs for s in pair.sentences if s.value}
    return dataclasses.replace(
        task,
        pairs=tuple(pairs),
        regions=(*task.regions, REPLY)[: len(pairs[0].base.spans)],
        words=task.words if task.concept else answers,
        opens=task.opens and not chat,
        templated=chat,
    )
