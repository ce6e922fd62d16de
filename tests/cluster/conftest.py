import pytest

from tests.support.families import save_family_model
from tests.support.in_process import serve


@pytest.fixture(scope="module")
def qwen_server(tmp_path_factory):
    folder = save_family_model("qwen3", tmp_path_factory.mktemp("qwen3"))
    with serve(folder, engine={"kv_tokens": 2048, "speculation": "ngram"}) as served:
        yield served


@pytest.fixture
def qwen(qwen_server):
    """The API over random weights with Qwen3's template. `r0.script` sets what they write."""
    qwen_server.r0.script = None
    return qwen_server
