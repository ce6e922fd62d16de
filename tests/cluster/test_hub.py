"""Loading by name, from a hub on loopback."""

import json
import os
import subprocess
import sys
from codecs import BOM_UTF8
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from cluster.text.tokenizer import ModelTokenizer

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def files(tiny_chat):
    return {path.name: path.read_bytes() for path in tiny_chat.iterdir()}


@pytest.fixture
def moving_hub(files):
    """Its files by branch are still at the old commit, while its API names the new one."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            revision, _, name = self.path.removeprefix("/mill/tiny/resolve/").partition("/")
            if self.path.startswith("/api/"):
                body = json.dumps([] if "/tree/" in self.path else {"id": "mill/tiny", "sha": NEW}).encode()
            else:
                body = files.get(name, b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", OLD if revision == "main" else revision)
            self.send_header(
                *(("ETag", sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound"))
            )
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def load(hub, cache):
    """A text's ids and the chat template, from a process that has only this hub and cache."""
    variables = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    variables |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NO_PROXY": "127.0.0.1"}
    script = (
        "import json; from cluster.text.tokenizer import ModelTokenizer;"
        "codec = ModelTokenizer('mill/tiny');"
        "print(json.dumps([codec.encode('A mill race'), codec.hf_tokenizer.chat_template]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables, timeout=120)
    return json.loads(printed)


@pytest.mark.parametrize("ending", [".json", ".jinja"])
def test_files_with_byte_order_marks_load_into_an_empty_cache(files, moving_hub, tiny_chat, tmp_path, ending):
    files |= {name: BOM_UTF8 + content for name, content in files.items() if name.endswith(ending)}
    plain = ModelTokenizer(str(tiny_chat))
    assert load(moving_hub, tmp_path) == [plain.encode("A mill race"), plain.hf_tokenizer.chat_template]


def test_the_tokenizer_comes_from_the_commit_that_the_models_other_files_do(moving_hub, tmp_path):
    load(moving_hub, tmp_path)
    cached = {(path.parent.name, path.name) for path in tmp_path.glob("*/snapshots/*/*")}
    assert {(OLD, "tokenizer.json"), (OLD, "generation_config.json")} <= cached
    assert {commit for commit, _ in cached} == {OLD}
