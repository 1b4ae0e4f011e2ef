"""The migrations that all studies share, on every stored result."""

import json
from pathlib import Path

import pytest

from geoprobe.core.origin import ModelIdentity
from geoprobe.results.base import load_result
from geoprobe.results.storage.envelope import write_record

pytestmark = pytest.mark.quick

FIXTURES = Path(__file__).parent
RESULT_NAMES = sorted({path.parent.name for path in FIXTURES.glob("*format-*/*.json")})


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_a_stored_result_gets_a_complete_identity_and_survives_a_round_trip(name, tmp_path):
    result = load_result(FIXTURES / name)
    stored = json.loads((FIXTURES / name / result.FORMAT.file).read_text(encoding="utf-8"))
    assert result.model_identity.keys() >= ModelIdentity.__required_keys__
    assert result.model_identity.items() >= stored["settings"]["model"].items()
    write_record(result, tmp_path, views={})
    copy = load_result(tmp_path)
    assert (copy.settings, copy.verdict) == (result.settings, result.verdict)
    assert repr(copy) == repr(result)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format-1", (None, None, None)),
        ("format-2", (None, 2, "<|endoftext|>")),
        ("contrast-format-1", ("gpt2", 2, "<|endoftext|>")),
    ],
)
def test_missing_identity_keys_come_from_the_settings_or_are_none(name, expected):
    identity = load_result(FIXTURES / name).model_identity
    assert (identity["model_type"], identity["layers"], identity["opening"]) == expected


def test_a_missing_verdict_gets_its_reason():
    assert load_result(FIXTURES / "format-1").verdict.reasons == [
        "Not assessed: this run was saved before geoprobe gave verdicts; run it again."
    ]
