"""Compiles kernels and captures CUDA graphs at start-up, so that no request waits for that."""

from collections.abc import Sequence
from dataclasses import replace

from engine.core.plan import BLOCK_TOKENS, DraftPlan, PassPlan, blocks_for
from engine.core.request import Request, SamplingParams
from engine.core.step import Chunk
from engine.forward.model_forward import ModelForward
from engine.runner.levels import LoadedLevel
from engine.sampling.sampler import CandidateSearch, Sampling

# These settings reach every sampling kernel.
_ALL_SAMPLING_FEATURES = SamplingParams(top_k=2, top_p=0.5, repetition_penalty=2, logprobs=1)
_GRAMMAR_MASK = b"\xff" * 4


def warm_up(levels: Sequence[LoadedLevel]) -> None:
    """Compiles the kernels of every level, and captures the graphs of the base level.

    The base level must be the current one. Only draft models have kernels that differ by level,
    and the planes that they read are resident at the base level too.
    """
    base_level = levels[0]
    _warm_up_target(base_level.model)
    compiled: set[object] = set()
    for level in levels:
        if level.draft_forward is None:
            continue
        # The rows tell apart matrices that differ in having a bias, or in how their sums are split.
        kernel_variants = {(tile.rows, tile.columns, tile.format) for tile in level.draft_forward.plan.tiles}
        if not kernel_variants <= compiled:
            _warm_up_draft(level.draft_forward, capture=level is base_level)
            compiled |= kernel_variants


def _warm_up_target(model: ModelForward) -> None:
    with model.device.active():
        model.prepare_shapes(capture=True)
        _run_prompts(model)
        if experts := model.weights.experts:
            experts.reset()


def _warm_up_draft(model: ModelForward, capture: bool) -> None:
    plan = model.plan
    with model.device.active():
        model.prepare_shapes(capture)
        if isinstance(plan, DraftPlan) and plan.is_separate_model:
            _run_prompts(model)
        for params in (_ALL_SAMPLING_FEATURES, SamplingParams()):
            root = replace(_dummy_chunk(plan, 1, params), tree_slots=(0,))
            CandidateSearch(model.device, model.run([root]), [root], grammar_masks={0: _GRAMMAR_MASK}).wait()
        if not capture:
            model.forget_graphs()


def _run_prompts(model: ModelForward) -> None:
    plan = model.plan
    max_length = min(plan.max_step_tokens, plan.max_model_len)
    _run(model, _dummy_chunk(plan, max_length, _ALL_SAMPLING_FEATURES))
    _run(model, _dummy_chunk(plan, min(2, max_length), SamplingParams()))
    _run(model, _dummy_chunk(plan, 1, SamplingParams()))


def _dummy_chunk(plan: PassPlan, length: int, params: SamplingParams) -> Chunk:
    request = Request(id="warm-up", prompt=[0] * length, sampling=params, seed=0)
    num_blocks = blocks_for(length)
    return Chunk(
        request=request,
        start=0,
        tokens=request.prompt,
        block_table=list(range(num_blocks)),
        output=[],
        state_blocks=range(num_blocks, num_blocks + plan.num_state_blocks),
        state_position=(length - 1) // BLOCK_TOKENS * BLOCK_TOKENS,
    )


def _run(model: ModelForward, chunk: Chunk) -> None:
    model.weights.ring.begin_pass()
    logits = model.run([chunk])
    sampling = Sampling(model.device, logits, [chunk], grammar_masks={0: _GRAMMAR_MASK})
    model.weights.ring.end_pass()
    sampling.wait()
