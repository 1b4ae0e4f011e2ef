import hashlib
import http.server
import re
import threading

import pytest

from geoprobe.core.errors import InputError
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.corpora import downloads
from geoprobe.data.corpora.reading import read_examples

FILES = {"a.text": b"the dog has gone . <eos>\n", "a.gold": b"2\thas\thave\t0\n"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path.removeprefix("/owner/name/c0ffee/data/"))
        self.send_response(404 if content is None else 200)
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests = dict(FILES), []
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    source = downloads.Release("owner/name", "c0ffee", checksums, folder="data/")
    monkeypatch.setattr(downloads, "HOST", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(downloads, "DATASETS", {"linzen": (source,)})
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def read():
    return [example.fact for example in read_examples("linzen", load_concept("verbal-number"))]


def test_a_dataset_is_fetched_once_and_again_if_damaged(server, tmp_path):
    assert read() == read() == ["has"]
    assert len(server.requests) == 2
    (tmp_path / "datasets/linzen/a.gold").write_text("damaged")
    assert read() == ["has"]
    assert len(server.requests) == 3


def test_a_changed_file_is_refused_and_not_kept(server, tmp_path):
    server.files["a.text"] = b"something else"
    with pytest.raises(InputError, match="checksum differs"):
        read()
    assert not list((tmp_path / "datasets/linzen").iterdir())


@pytest.mark.parametrize("fault", ["missing", "offline"])
def test_a_failure_gives_the_address_and_the_way_round(server, fault):
    server.files.clear()
    if fault == "offline":
        server.shutdown()
        server.server_close()
    address = re.escape(f"{downloads.HOST}/owner/name/c0ffee/data/a.text")
    with pytest.raises(InputError, match=f"{address}.*by hand.*--examples a.text"):
        read()


def test_every_source_is_pinned():
    assert set(downloads.DATASETS) == {"linzen", "ud-english", "ud-french"}
    for source in (source for sources in downloads.DATASETS.values() for source in sources):
        assert re.fullmatch("[0-9a-f]{40}", source.commit)
        assert all(re.fullmatch("[0-9a-f]{64}", digest) for digest in source.checksums.values())
