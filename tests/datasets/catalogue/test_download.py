"""Downloads, from a server that the test runs on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.errors import RunError, UserError
from fedshift.datasets.catalogue.download import Remote, fetch
from fedshift.datasets.reading.dataset import list_domains
from tests.support.helpers import fedshift
from tests.support.published import parquet

CONTENT = bytes(range(256)) * 2000
COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if (content := server.files.get(self.path.partition("?")[0])) is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:][: server.cut_after])

    def do_HEAD(self):
        content = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.starts, server.ranges, server.cut_after = {"/a": CONTENT}, [], True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.remote = Remote(f"{server.url}/a", "a.zip", f"md5:{hashlib.md5(CONTENT).hexdigest()}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_transfer_goes_on(server, tmp_path, ranges):
    server.cut_after = 2**16
    with pytest.raises(RunError, match="again to go on"):
        fetch(server.remote, tmp_path)
    assert not (tmp_path / "a.zip").exists()
    server.cut_after, server.ranges = None, ranges
    fetch(server.remote, tmp_path)
    fetch(server.remote, tmp_path)
    assert (tmp_path / "a.zip").read_bytes() == CONTENT
    assert server.starts == [0, 2**16, 2 * 2**16, 3 * 2**16 * ranges]


def test_a_wrong_file_is_not_kept_and_the_users_own_is_not_replaced(server, tmp_path):
    server.files["/a"] = CONTENT[::-1]
    with pytest.raises(RunError, match="checksum"):
        fetch(server.remote, tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_size] == []
    (tmp_path / "a.zip").write_text("mine")
    with pytest.raises(UserError, match="there already"):
        fetch(server.remote, tmp_path)
    with pytest.raises(RunError, match="404"):
        fetch(Remote(f"{server.url}/b", "b.zip"), tmp_path)


def test_the_command_fetches_a_dataset_from_a_hub(server, tmp_path):
    parquet(
        tmp_path / "source", {"image": [0, 1], "label": [0, 1], "domain": ["photo", "sketch"]}, {"label": ["a", "b"]}
    )
    content, name = (tmp_path / "source").read_bytes(), "data/train-00000-of-00001.parquet"
    lfs = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
    listing = {
        "id": "flwrlabs/pacs",
        "sha": COMMIT,
        "siblings": [{"rfilename": name, "lfs": lfs}, {"rfilename": "README.md"}],
    }
    server.files["/api/datasets/flwrlabs/pacs"] = json.dumps(listing).encode()
    server.files[f"/datasets/flwrlabs/pacs/resolve/{COMMIT}/{name}"] = content
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    done = fedshift("data", "download", "pacs", cwd=tmp_path, env=env | {"HF_ENDPOINT": server.url})
    assert done.returncode == 0, done.stderr
    assert "Terms:" in done.stdout
    assert "checksum verified" in done.stdout
    assert list(list_domains(tmp_path / "data" / "pacs")) == ["photo", "sketch"]


def test_without_a_stable_source_it_gives_instructions():
    assert "git clone" in CliRunner().invoke(app, ["data", "download", "office-caltech10"]).output
    unknown = CliRunner().invoke(app, ["data", "download", "pac"])
    assert unknown.exit_code == 2
    assert "Did you mean 'pacs'" in unknown.output
