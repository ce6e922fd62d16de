"""Settings and checkpoints as people write and save them."""

import json
import shutil
from codecs import BOM_UTF8

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from typer.testing import CliRunner

from deployments.cli import serve
from deployments.cli.main import app
from deployments.serve.config import ServeConfig
from engine.core.sizes import GiB
from headrace import LLM, HeadraceError, SamplingParams

YAML = "model: m\nvram: 16 GiB\npacking: off\nmax-queue: 7\nsynthetic: false\napi_key: [a, 0123]\nport: 9\n"
SETTINGS = {"model": "m", "vram": 16 * GiB, "packing": "off", "max_queue": 7, "api_key": ["a", "0123"]}


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """What `serve` would run with, or its complaint."""

    def run(content, *flags):
        (tmp_path / "c").write_bytes(content)
        served = []
        monkeypatch.setattr(
            serve, "_serve", lambda config, address, host, port: served.append((config, port))
        )
        done = CliRunner().invoke(
            app, ["serve", "--config", str(tmp_path / "c"), *flags], env={"COLUMNS": "400"}
        )
        return served[0] if served else done.output

    return run


@pytest.mark.parametrize("text", [YAML, json.dumps(SETTINGS | {"port": 9}, indent="\t")])
def test_a_config_file_reads_the_same_with_a_bom_or_crlf(configured, text):
    windows = text.replace("\n", "\r\n")
    for content in (text.encode(), BOM_UTF8 + windows.encode(), windows.encode("utf-16")):
        assert configured(content) == (ServeConfig(**SETTINGS), 9)


def test_flags_win_over_the_file(configured):
    assert configured(YAML.encode(), "other", "--max-queue", "1")[0] == ServeConfig(
        **SETTINGS | {"model": "other", "max_queue": 1}
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            b"model: m\nmax_model_length: 9",
            "'max_model_length' is not a setting; the nearest is max_model_len",
        ),
        (b"model: m\nvram: lots", "'lots' is not a size"),
        (b"model: m\nvram: [1, 2]", "vram takes one value"),
        (b"model: m\napi_key: ''", "not empty"),
        (b"model: m\napi_key:", "api_key takes one value"),
        (b"model: m\nvram: 1g\nvram: 2g", "vram is set twice"),
        (b"model: m\ncors_origin: example.com", "not an origin"),
        (b"- a", "key: value"),
        (b"a: [", "cannot read"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_cause(configured, content, words):
    assert words in configured(content)


def test_a_misspelt_setting_is_named_with_the_nearest_right_one_everywhere(configured):
    assert "--kv-tokens" in configured(b"model: m", "--kv-token", "9")
    with pytest.raises(ValidationError, match=r"'kv_token' .* the nearest is kv_tokens"):
        LLM("m", kv_token=9)
    with pytest.raises(ValidationError, match=r"'apikey' .* the nearest is api_key") as refusal:
        ServeConfig.model_validate({"model": "m", "apikey": "secret"})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "nbytes"), [("16GB", 16 * 10**9), ("16 GiB", 16 * GiB), ("15.5g", 15.5 * GiB)]
)
def test_sizes_parse_as_people_write_them(text, nbytes):
    assert ServeConfig(model="m", vram=text).vram == nbytes


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "gpu-box"])
def test_listening_beyond_loopback_takes_a_key_or_anonymous_access_by_name(monkeypatch, host):
    with pytest.raises(HeadraceError, match=r"no API key.*--allow-anonymous"):
        ServeConfig(model="m").refuse_open_server(host)
    ServeConfig(model="m", allow_anonymous=True).refuse_open_server(host)
    monkeypatch.setenv("HEADRACE_API_KEY", "secret")
    keyed = ServeConfig(model="m").with_key_from_environment()
    keyed.refuse_open_server(host)
    assert "secret" not in repr(keyed)


@pytest.mark.parametrize(
    ("flags", "key", "words"),
    [
        (["--host", "0.0.0.0"], None, "no API key"),
        (["--host", "0.0.0.0", "--address", "auto"], None, "no API key"),
        ([], "", "HEADRACE_API_KEY is empty"),
        ([], " , ", "not empty"),
        (["--allow-anonymous"], "secret", "Choose one"),
        (["--allow-anonymous", "--api-key", "secret"], None, "cannot go with an API key"),
        (["--allowed-host", "example.com:8000"], None, "no scheme or port"),
    ],
)
def test_serve_refuses_doubtful_access_before_it_opens_anything(monkeypatch, flags, key, words):
    def listen(*arguments, **keywords):
        pytest.fail("it went on to listen")

    for name in ("serve_locally", "serve_on_cluster"):
        monkeypatch.setattr(f"deployments.server.{name}", listen)
    done = CliRunner().invoke(app, ["serve", "m", *flags], env={"HEADRACE_API_KEY": key, "COLUMNS": "400"})
    assert done.exit_code != 0 and words in f"{done.output} {done.exception}"


def test_anonymous_access_can_be_asked_for_in_a_file_and_beside_an_empty_key(configured, monkeypatch):
    monkeypatch.setenv("HEADRACE_API_KEY", "")
    config, _ = configured(b"model: m\nallow-anonymous: true\nallowed_host: [gpu-box, '[2001:db8::1]']")
    assert not config.is_local_only and config.allowed_host == ("gpu-box", "2001:db8::1")


def reply_of(folder):
    with LLM(folder) as llm:
        (reply,) = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(seed=1))
    return reply.prompt_token_ids, reply.token_ids


def test_a_checkpoint_reads_the_same_with_a_bom_and_crlf(tiny_chat, tmp_path):
    shutil.copytree(tiny_chat, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{\n"max_new_tokens": 5,\n"top_k": 3\n}')
    weights = {"weight_map": dict.fromkeys(load_file(tmp_path / "model.safetensors"), "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(weights, indent=1))
    expected, texts = reply_of(tmp_path), [*tmp_path.glob("*.json"), *tmp_path.glob("*.jinja")]
    for path in texts:
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(texts) >= 6 and len(expected[1]) == 5 and reply_of(tmp_path) == expected


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoints_code_and_pickles_never_run(tiny_chat, tmp_path):
    folder, ran = shutil.copytree(tiny_chat, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    torch.save(Trap(ran), folder / "pytorch_model.bin")
    classes = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B", "AutoTokenizer": ["own.C", "own.C"]}
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    (folder / "generation_config.json").write_text('{"max_new_tokens": 2}')
    assert len(reply_of(folder)[1]) == 2

    (folder / "chat_template.jinja").write_text(f"{{{{ lipsum.__globals__.os.mknod({str(ran)!r}) }}}}")
    with pytest.raises(HeadraceError, match="template"):
        reply_of(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(HeadraceError, match="safetensors"):
        LLM(folder)
    assert not ran.exists()
