"""Downloads from a mock hub on the loopback interface, and the message of each failure."""

import functools
import hashlib
import http.server
import json
import socket
import threading

import numpy as np
import peft
import pytest
import transformers
from huggingface_hub import constants, file_download, hf_api, metadata_load

import geoprobe as gp
from geoprobe.models.hub import download_files
from tests import tiny
from tests.models.test_exporting import TEXT, erasure_of, our_logits

pytestmark = pytest.mark.quick

COMMIT = "1" * 40
CONFIG = b'{"model_type": "gpt2"}'
ERROR_RESPONSES = {
    "absent": (404, "RepoNotFound"),
    "gated": (403, "GatedRepo"),
    "no-revision": (404, "RevisionNotFound"),
    "outage": (501, "NotImplemented"),
}


class MockHub(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` for any model, except those named in `ERROR_RESPONSES`."""

    def do_GET(self):
        files = self.server.files
        etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        self.server.requests.append(self.path)
        if "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": etags[name]}
                for name, content in files.items()
            ]
            body = json.dumps(entries).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "maker/small", "sha": COMMIT}).encode()
        elif (name := self.path.split("/", 5)[-1]) in files:
            body, headers["ETag"] = files[name], etags[name]
        else:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        for name, (error_status, error_code) in ERROR_RESPONSES.items():
            if f"maker/{name}" in self.path:
                status, headers, body = error_status, {"X-Error-Code": error_code}, b""
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def set_endpoint(monkeypatch, port):
    endpoint = f"http://localhost:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)  # the shared client copied it at import
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.files, server.requests = {"config.json": CONFIG}, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        set_endpoint(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_beyond_the_limit_of_poll_does_not_stop_a_download(setting, monkeypatch):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    directory = download_files("maker/small", None, ["*.json"])
    assert (directory / "config.json").read_bytes() == CONFIG


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("absent", "has no public model 'maker/absent'; check its name"),
        ("gated", "is gated: accept its terms"),
        ("no-revision", "has no revision 'step7'"),
        ("outage", "Could not download .*501"),
    ],
)
def test_a_response_of_the_hub_is_reported_as_the_cause(name, expected):
    with pytest.raises(gp.InputError, match=expected) as error:
        gp.load_model(f"maker/{name}", revision="step7")
    assert ("its name" in str(error.value)) == (name == "absent")


def test_a_refused_connection_is_reported_with_the_endpoint(monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        set_endpoint(monkeypatch, not_listening.getsockname()[1])
        with pytest.raises(gp.InputError, match=r"from http://localhost:\d+ \(ConnectError"):
            gp.load_model("maker/small")


def test_offline_mode_is_reported_as_the_cause(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(gp.InputError, match="not in the cache, and HF_HUB_OFFLINE"):
        gp.load_model("maker/small")


def test_an_unwritable_cache_is_reported_as_the_cause(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file"))
    with pytest.raises(gp.InputError, match="NotADirectoryError"):
        gp.load_model("maker/small")


LICENSE_METADATA = {"license": "other", "license_name": "maker-1.0", "license_link": "LICENSE"}
EXPORTED_FILES = {
    "LICENSE": b"terms",
    "Notice": b"notice",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "modeling_small.py": b"",
}


@pytest.fixture
def published_model(mock_hub, tmp_path):
    """Publishes a tiny model with a licence, a second chat template, code and unrelated files."""
    source = tiny.save_random(tmp_path / "source", "GPT2")
    config = json.loads((source / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_small.Small"}
    front_matter = "".join(f"{key}: {value}\n" for key, value in LICENSE_METADATA.items())
    mock_hub.files = {path.name: path.read_bytes() for path in source.iterdir()} | EXPORTED_FILES
    mock_hub.files |= {
        "config.json": json.dumps(config).encode(),
        "README.md": f"---\n{front_matter}---\n# Small".encode(),
        "eval_results.json": b"{}",
        "train.py": b"",
        "onnx/config.json": b"{}",
    }


def test_an_export_of_a_hub_model_has_its_license_templates_and_code(published_model, tmp_path):
    erasure = erasure_of(model := gp.load_model("maker/small"))
    assert not list(model.checkpoint.folder.glob("*.py"))
    erasure.export(tmp_path / "model")
    erasure.export(tmp_path / "adapter", adapter=True)
    for name, content in EXPORTED_FILES.items():
        assert (tmp_path / "model" / name).read_bytes() == content
    assert not any((tmp_path / "model" / n).exists() for n in ("eval_results.json", "train.py"))
    assert not (model.checkpoint.folder / "onnx").exists()
    assert (tmp_path / "adapter/LICENSE").read_bytes() == b"terms"
    adapter_config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert adapter_config["base_model_name_or_path"] == "maker/small"
    assert adapter_config["revision"] == COMMIT
    expected = LICENSE_METADATA | {"base_model": "maker/small"}
    for kind in ("model", "adapter"):
        metadata = metadata_load(tmp_path / kind / "README.md")
        assert {key: metadata[key] for key in expected} == expected


def test_an_offline_export_has_the_cached_license_and_names_missing_files(
    published_model, mock_hub, tmp_path, monkeypatch
):
    erasure = erasure_of(model := gp.load_model("maker/small"))
    (model.checkpoint.folder / "Notice").unlink()
    mock_hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(gp.Notice, match="download Notice, modeling_small.py.*try again online"):
        erasure.export(output_directory := tmp_path / "model")
    (model.checkpoint.folder / "eval_results.json").unlink()
    assert gp.load_model("maker/small", revision=COMMIT).fingerprint == model.fingerprint
    assert not mock_hub.requests
    assert (output_directory / "LICENSE").exists()
    assert (output_directory / "additional_chat_templates/tool_use.jinja").exists()
    assert "auto_map" not in (output_directory / "config.json").read_text()

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    erasure.export(output_directory, overwrite=True)
    assert all((output_directory / name).exists() for name in EXPORTED_FILES)


def test_a_hub_model_with_an_adapter_is_refused_with_advice_that_applies_it(
    published_model, mock_hub, tmp_path, monkeypatch
):
    # PEFT reaches a default timeout that the hub client took from the environment at import.
    get_metadata = functools.partial(file_download.get_hf_file_metadata, timeout=10)
    monkeypatch.setattr(file_download, "get_hf_file_metadata", get_metadata)
    erasure = erasure_of(base_model := gp.load_model(tmp_path / "source"))
    erasure.export(tmp_path / "adapter", adapter=True)
    mock_hub.files |= {path.name: path.read_bytes() for path in tmp_path.glob("adapter/adapter_*")}
    with pytest.raises(gp.InputError, match=r"adapter_config.json.*AutoPeftModelForCausalLM"):
        gp.load_model("maker/small")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained("maker/small").merge_and_unload()
    model = gp.load_model(merged, transformers.AutoTokenizer.from_pretrained(tmp_path / "source"))
    logits = gp.forward(model, model.tokenize(TEXT), logits="all").logits
    np.testing.assert_allclose(logits, our_logits(base_model, erasure), atol=2e-3)
