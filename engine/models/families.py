"""Model families as data: from a transformers config to a ModelSpec."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from engine.core.errors import ModelError
from engine.core.sizes import DType
from engine.core.spec import EMBEDDING, HEAD, LayerSpec, ModelSpec, Part, Weight

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


@dataclass(frozen=True, slots=True)
class Family:
    biased: Callable[[Any], set[str]] = lambda config: set()
    """Which of a layer's matrices have a bias, given the config."""
    head_norms: bool = False
    """Whether each query and key head is normalised before RoPE."""
    windowed: bool = True
    """Whether the config's sliding window applies."""


def _attention_biases(config: Any) -> set[str]:
    return {"qkv", "out"} if config.attention_bias else set()


def _llama_biases(config: Any) -> set[str]:
    return _attention_biases(config) | ({"gate_up", "down"} if config.mlp_bias else set())


FAMILIES = {
    "llama": Family(_llama_biases, windowed=False),
    "mistral": Family(),
    "ministral": Family(),  # what transformers calls a Mistral with `layer_types`
    "qwen2": Family(lambda config: {"qkv"}),
    "qwen3": Family(_attention_biases, head_norms=True),
}


def build_spec(name: str, config: Any) -> ModelSpec:
    """`config` is a transformers config whose `model_type` is in FAMILIES."""
    _check_supported(name, config)
    family = FAMILIES[config.model_type]
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    matrices: list[Weight] = []
    vectors: list[Weight] = []
    for layer in range(config.num_hidden_layers):
        for weight in _layer_weights(config, family, layer, head_size):
            (matrices if len(weight.shape) == 2 else vectors).append(weight)

    table = Part("model.embed_tokens.weight", (config.vocab_size, config.hidden_size))
    matrices.append(
        Weight(HEAD, (table if config.tie_word_embeddings else Part("lm_head.weight", table.shape),))
    )
    vectors.append(Weight("final_norm", (Part("model.norm.weight", (config.hidden_size,)),)))
    dtype: Any = str(config.dtype).removeprefix("torch.")
    return ModelSpec(
        name=name,
        dtype=dtype if dtype in get_args(DType) else None,
        hidden=config.hidden_size,
        mlp=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        vocabulary=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        rope=dict(config.rope_parameters),
        max_positions=config.max_position_embeddings,
        layers=_layers(config, family),
        embedding=Weight(EMBEDDING, (table,)),
        matrices=tuple(matrices),
        vectors=tuple(vectors),
    )


def _layers(config: Any, family: Family) -> tuple[LayerSpec, ...]:
    window = config.sliding_window if family.windowed else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(LayerSpec(window if kind == "sliding_attention" else None) for kind in kinds)


def _layer_weights(config: Any, family: Family, layer: int, head_size: int) -> list[Weight]:
    hidden, mlp = config.hidden_size, config.intermediate_size
    query, key = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    modules: dict[str, dict[str, tuple[int, ...]]] = {
        "attention_norm": {"input_layernorm": (hidden,)},
        "qkv": {
            "self_attn.q_proj": (query, hidden),
            "self_attn.k_proj": (key, hidden),
            "self_attn.v_proj": (key, hidden),
        },
        "out": {"self_attn.o_proj": (hidden, query)},
        "mlp_norm": {"post_attention_layernorm": (hidden,)},
        "gate_up": {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden)},
        "down": {"mlp.down_proj": (hidden, mlp)},
    }
    if family.head_norms:
        modules["head_norms"] = {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}

    weights = []
    for role, shapes in modules.items():
        stems = {f"model.layers.{layer}.{module}": shape for module, shape in shapes.items()}
        parts = tuple(Part(f"{stem}.weight", shape) for stem, shape in stems.items())
        weights.append(Weight(f"{layer}.{role}", parts, layer))
        if role in family.biased(config):
            parts = tuple(Part(f"{stem}.bias", shape[:1]) for stem, shape in stems.items())
            weights.append(Weight(f"{layer}.{role}.bias", parts, layer))
    return weights


def _check_supported(name: str, config: Any) -> None:
    rope = config.rope_parameters
    if rope.get("rope_type") not in ROPE_TYPES:
        problem = f"its RoPE type {rope.get('rope_type')!r} is not one of {', '.join(ROPE_TYPES)}"
    elif rope.get("partial_rotary_factor", 1) not in (1, None) and rope["rope_type"] != "proportional":
        problem = "it rotates only part of each head (partial_rotary_factor)"
    elif config.hidden_act not in ("silu", "swish"):
        problem = f"its activation is {config.hidden_act!r}, not silu"
    elif min(config.num_hidden_layers, config.num_key_value_heads, config.intermediate_size) < 1:
        problem = "its counts of layers, KV heads and MLP units must be positive"
    elif config.num_attention_heads % config.num_key_value_heads:
        problem = "num_attention_heads is not a multiple of num_key_value_heads"
    else:
        return
    raise ModelError(f"Cannot run {name}: {problem}.")
