"""A replica that Ray Serve starts after the checkpoint has been replaced."""

import shutil

import pytest

from tests.support.http import Stream, fetch, is_up, metric_by, wait_until
from tests.support.models import edit_tensors
from tests.support.server import Server

pytestmark = pytest.mark.slow


def test_a_replica_with_other_weights_does_not_serve_until_the_files_are_restored(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    with Server(tmp_path, folder, "--device", "cpu", "--kv-tokens", 512) as server:
        url = server.wait_for_url()
        ask = {"prompt": "a", "max_tokens": 6, "temperature": 0}
        expected = Stream(url, **ask).result()
        (name,) = metric_by(url, "passes_total")

        edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][1:].neg_())
        server.replica_process(name).kill()
        wait_until(lambda: not is_up(f"{url}/health"))
        reason = "differ from those that the server started with"
        wait_until(lambda: reason in server.output or is_up(f"{url}/health"), timeout_s=180)
        assert fetch(f"{url}/health")[0] == 503

        shutil.copy(tiny_chat / "model.safetensors", folder / "restored")
        (folder / "restored").replace(folder / "model.safetensors")
        wait_until(lambda: is_up(f"{url}/health"), timeout_s=180)
        assert Stream(url, **ask).result() == expected
