"""Caches all that `probe` computes from its corpus as one stage."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from geoprobe.core.errors import collect_notices, notify
from geoprobe.core.origin import Origin
from geoprobe.core.subspace import ARRAYS, Subspace
from geoprobe.results.pairing import Pairing
from geoprobe.results.verdict import Verdict
from geoprobe.storage.cache import Arrays, cached, from_json, to_json
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.result import MethodResult, Pool, Row

_DATA_OPTIONS = {"concept", "examples", "test_examples", "text", "ordinary_text", "subspace"}
"""The options that may name files. The key has their contents, and every other option's value."""


class ProbeScores(NamedTuple):
    """The computed fields of a `Run`. `settings` has only those that depend on the splits."""

    methods: dict[str, MethodResult]
    verdict: Verdict
    pool: Pool
    examples: list[Row]
    pairing: Pairing
    settings: dict[str, Any]


def _list_fields(instance: Any) -> list[Any]:
    return [getattr(instance, field.name) for field in dataclasses.fields(instance)]


def _describe_contexts(contexts: WeightedContexts | None) -> Any:
    """Returns all that `contexts` hold but their states, which follow from the model and tokens."""
    if contexts is None:
        return None
    # The type of a context says whether it is in the chat template.
    examples = [[type(each.context).__name__, _list_fields(each)] for each in contexts.examples]
    return [examples, contexts.tokens, contexts.weights.tolist(), contexts.groups.tolist()]


def _compute_key(
    pipeline: ProbePipeline, ordinary_lines: Sequence[str] | None, given: Subspace | None
) -> str:
    model, corpus, text = pipeline.model, pipeline.corpus, pipeline.corpus.text
    groups = None if not text or text.groups is None else text.groups.tolist()
    key = {
        "model": [model.identity(), type(model.network).__name__],
        "options": {k: v for k, v in vars(pipeline.options).items() if k not in _DATA_OPTIONS},
        "concept": _list_fields(pipeline.concept),
        "space": pipeline.partition.space,
        "source": corpus.source,
        "contexts": list(map(_describe_contexts, (corpus.contexts, corpus.test_contexts))),
        "text": text and [text.tokens, text.opening, text.ended, groups],
        "ordinary_text": ordinary_lines,
        "given_origin": given and given.origin,
    }
    return json.dumps(key, default=repr)


def _encode_scores(scores: ProbeScores, notices: list[str]) -> Arrays:
    arrays = {f"pool/{name}": array for name, array in vars(scores.pool).items()}
    arrays |= {f"influences/{name}": array for name, array in scores.pairing.influences.items()}
    methods = {}
    for method, result in scores.methods.items():
        arrays |= {f"{method}/{name}": array for name, array in result.subspace.arrays().items()}
        methods[method] = vars(result) | {"subspace": vars(result.subspace.origin)}
    content = {
        "methods": methods,
        "verdict": scores.verdict.encode(),
        "examples": scores.examples,
        "pairing": [scores.pairing.rows, list(scores.pairing.influences)],
        "settings": scores.settings,
        "notices": notices,
    }
    return jax.device_get(arrays) | {"content": to_json(content)}


def _decode_scores(arrays: Arrays) -> tuple[ProbeScores, list[str]]:
    content, methods = from_json(arrays["content"]), {}
    for method, fields in content["methods"].items():
        factors = jax.device_put([arrays[f"{method}/{name}"] for name in ARRAYS])
        subspace = Subspace(*factors, origin=Origin(**fields["subspace"]))
        methods[method] = MethodResult(**fields | {"subspace": subspace})
    rows, names = content["pairing"]
    scores = ProbeScores(
        methods=methods,
        verdict=Verdict.decode(content["verdict"]),
        pool=Pool(**{f.name: arrays[f"pool/{f.name}"] for f in dataclasses.fields(Pool)}),
        examples=content["examples"],
        pairing=Pairing(rows, {name: arrays[f"influences/{name}"] for name in names}),
        settings=content["settings"],
    )
    return scores, content["notices"]


def get_cached_scores(
    pipeline: ProbePipeline,
    ordinary_lines: Sequence[str] | None,
    given: Subspace | None,
    compute_scores: Callable[[], ProbeScores],
) -> ProbeScores:
    """Returns `compute_scores()`, or its cached result, whose notices are then raised again."""
    computed = list[ProbeScores]()

    def compute_arrays() -> Arrays:
        with collect_notices() as notices:
            computed.append(compute_scores())
        return _encode_scores(computed[0], notices)

    if not pipeline.options.cache:
        return compute_scores()
    key = _compute_key(pipeline, ordinary_lines, given)
    arrays = cached("scores", key, compute_arrays, inputs=given.arrays() if given else None)
    if computed:
        return computed[0]
    scores, notices = _decode_scores(arrays)
    for notice in notices:
        notify(notice)
    return scores
