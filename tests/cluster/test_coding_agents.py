"""The real Codex and Claude Code, with the settings in docs/clients.md, against a scripted model."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.support.families import save_family_model
from tests.support.in_process import serve
from tests.support.programs import require, require_only_loopback
from tests.support.scripted import call

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs" / "clients.md"
CONTEXT = 65536
KEY = "dummy"
SECRET = "The wheel has 48 paddles."
ANSWER = "I read the note, but I cannot see the picture."
LEFT_OUT = "[An image was left out here"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    require_only_loopback()
    require("codex", "claude")
    folder = save_family_model("qwen3", tmp_path_factory.mktemp("qwen3"), max_position_embeddings=CONTEXT)
    with serve(folder, engine={"kv_tokens": CONTEXT}, api={"api_key": KEY}) as server:
        yield server


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "note.txt").write_text(SECRET)
    Image.new("RGB", (8, 8), "blue").save(folder / "wheel.png")
    return folder


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "home"
    folder.mkdir()
    return folder


def settings_in_manual(served, heading):
    """The first code block under the heading, for this server."""
    block = re.search(rf"^## {heading}\n.*?```\w+\n(.*?)```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)[1]
    return block.replace("http://127.0.0.1:8000", served.url).replace("MODEL_NAME", "tiny")


def converse(served, calls, command, project, environment):
    """The model makes each call in turn, and then answers. Returns its prompts and the agent's output."""
    prompts = []

    def script(request):
        prompts.append(served.text_processor.tokenizer.decode(request.prompt))
        return [*calls, ANSWER][prompts[-1].count("<tool_response>\n")]

    served.r0.script = script
    done = subprocess.run(
        [shutil.which(command[0]), *command[1:], "Read note.txt, and then look at wheel.png."],
        cwd=project,
        env=environment | {"PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return prompts, done.stdout


def check_round_trips(prompts, printed):
    assert printed.strip() == ANSWER
    assert [SECRET in prompt for prompt in prompts] == [False, True, True]
    assert [LEFT_OUT in prompt for prompt in prompts] == [False, False, True]
    # Each turn finds all of the one before it in the cache.
    assert prompts[2].startswith(prompts[1].rpartition("<|im_start|>assistant")[0])
    assert prompts[1].startswith(prompts[0].rpartition("<|im_start|>assistant")[0])


def test_codex_reads_a_file_and_an_image(served, project, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(settings_in_manual(served, "Codex"))
    calls = [call("exec_command", cmd="cat note.txt"), call("view_image", path=str(project / "wheel.png"))]
    command = ["codex", "exec", "--skip-git-repo-check"]
    check_round_trips(*converse(served, calls, command, project, {"HOME": home, "HEADRACE_API_KEY": KEY}))


def test_claude_code_reads_a_file_and_an_image(served, project, home):
    variables = dict(
        re.findall(r"^export (\w+)=(\S+)", settings_in_manual(served, "Claude Code"), re.MULTILINE)
    )
    environment = variables | {"HOME": home, "ANTHROPIC_API_KEY": KEY}
    calls = [call("Read", file_path=str(project / name)) for name in ("note.txt", "wheel.png")]
    check_round_trips(*converse(served, calls, ["claude", "--print"], project, environment))
