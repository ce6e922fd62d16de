"""The benchmarks of experts run, on sizes that a CPU can afford."""

import json

import torch

from benchmarks import expert_traces, experts


def test_every_case_of_the_engines_benchmark_gives_a_row(tmp_path, capsys):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 6, "vocab_size": 256}
    config = {"model_type": "qwen3_moe", "dtype": "float32", "num_experts": 32, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"num_attention_heads": 4}))
    settings = experts.EngineSettings(
        model=str(tmp_path), synthetic=True, speculation="off", expert_cache="50MiB", cpu_threads=1
    )
    engine = experts.load_engine(settings, experts.plan_here(settings))
    for case in ("off", "auto"):
        experts.run_case(engine, case, stream_counts=[1], num_tokens=8)
    engine.close()

    off, auto = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert (off[1], off[6]) == ("off", "0%") and auto[1] == "1"
    assert 60 < float(off[5].rstrip("%")) < 100


def test_counting_uses_beats_lru_on_a_trace_whose_favourite_lru_forgets(tmp_path):
    # The prompt and every third token use expert 0. In between come experts that are used once.
    lines = ["# a comment", "phase,step,layer,expert", *(f"0,{step},0,0" for step in range(4))]
    lines += [f"1,{step},0,{step if step % 3 else 0}" for step in range(4, 34)]
    (tmp_path / "trace.csv").write_text("\n".join(lines))
    passes = expert_traces.read_passes(tmp_path / "trace.csv", num_experts=40)
    assert torch.equal(passes.sum((1, 2)), torch.tensor([4] + [1] * 30))
    assert expert_traces.lru_hit_rate(passes, num_slots=2) == 0
    assert expert_traces.hit_rate(passes, num_slots=2) == 1 / 3
