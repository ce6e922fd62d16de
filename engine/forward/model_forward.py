"""One model's forward pass: it pads the batch, uploads it, and replays a CUDA graph if it has one."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from engine.core.buffers import OVERLAPPING_BUFFERS
from engine.core.plan import BLOCK_TOKENS, PassPlan, PassShape
from engine.core.step import Chunk
from engine.device.base import Work
from engine.device.batch import Batch
from engine.forward.inputs import StepInputs
from engine.models.decoder import Decoder, Scorer
from engine.models.kv_layout import kv_by_group, kv_caches
from engine.weights.arena import DeviceArena, view_as
from engine.weights.store import WeightStore

# Kernels choose a variant by the size of a pass. These sizes, and the largest, reach every variant.
_SIZES_TO_COMPILE = (1, 2, 16, 32)
# KV moves this many tokens at a time, which bounds the temporary copy.
_MAX_MOVED_TOKENS = 64


def take_buffers(plan: PassPlan, arena: DeviceArena) -> dict[str, Tensor]:
    """Takes a model's activation buffers from the arena. Some are never used at once, and overlap."""
    shared_bytes = max(buffer.nbytes for name, buffer in plan.buffers.items() if name in OVERLAPPING_BUFFERS)
    shared_memory = arena.take_bytes(shared_bytes)
    return {
        name: view_as(shared_memory, buffer) if name in OVERLAPPING_BUFFERS else arena.take(buffer)
        for name, buffer in plan.buffers.items()
    }


class ModelForward:
    """Call its methods while its device is active."""

    def __init__(
        self,
        plan: PassPlan,
        weights: WeightStore,
        buffers: Mapping[str, Tensor],
        kv_blocks: Tensor,
        kv_offset_bytes: int = 0,
    ) -> None:
        """`kv_blocks` has a row of bytes for each block. This model's KV starts at the offset in each."""
        self.plan = plan
        self.weights = weights
        self.device = weights.device
        self.logits = buffers["logits"]
        self.buffers = buffers
        self.last_pass_was_cold = False
        """Whether the latest pass still lacked its CUDA graph. Its time then says nothing of later ones."""
        self._own_kv = kv_blocks[:, kv_offset_bytes:]
        self._decoder = self._create_decoder(kv_blocks)
        self._inputs = StepInputs(plan, self.device, buffers)
        self._graphs: dict[PassShape, Work] = {}
        # Nothing may be compiled during a capture, so only a shape that has run can be captured.
        self._capturable_shapes: set[PassShape] = set()

    @property
    def hidden_states(self) -> Tensor:
        """What the latest pass gave the output head for each token. `first_rows` finds a chunk's."""
        return self.buffers["normed"]

    @property
    def first_rows(self) -> Sequence[int]:
        """The row of the first token of each chunk in the latest pass."""
        return self._inputs.first_rows

    def uses_graph_for(self, chunks: Sequence[Chunk]) -> bool:
        return self._padded(_shape_of(chunks)) in self._capturable_shapes

    def run(
        self,
        chunks: Sequence[Chunk],
        input_tokens: Tensor | None = None,
        scorer: Scorer | None = None,
    ) -> Tensor:
        """Queues a forward pass. Returns the logits that it will write, with a row for each chunk.

        `input_tokens` is on the device, and replaces the token of each chunk, which must be a decode.
        A `scorer` is given the logits of every token, and such a pass is never padded.
        """
        unpadded = _shape_of(chunks)
        shape = unpadded if scorer else self._padded(unpadded)
        self._inputs.upload(chunks, shape)
        if input_tokens is not None:
            self._inputs.replace_tokens(input_tokens)

        wants_graph = not scorer and self.plan.uses_cuda_graphs and shape in self.plan.padded_shapes
        self.last_pass_was_cold = wants_graph and shape not in self._graphs
        if not wants_graph:
            max_query_length = max(len(chunk.tokens) for chunk in chunks)
            self._decoder.forward(self._inputs.batch(shape, max_query_length), scorer)
        elif shape in self._capturable_shapes:
            self._graph(shape)()
        else:
            self._decoder.forward(self._padded_batch(shape))
            self._capturable_shapes.add(shape)

        if shape.num_decodes > unpadded.num_decodes:
            # Padding lies between the decodes and the prefills. Row i must belong to chunk i.
            for index in range(unpadded.num_prefills):
                source = self.logits[shape.num_decodes + index]
                self.device.ops.copy_mapped(source, self.logits[unpadded.num_decodes + index])
        return self.logits[: len(chunks)]

    def move_kv(self, moves: Sequence[tuple[list[int], list[int]]]) -> None:
        """Queues copies of tokens' KV. A move has a source and a target slot of the pool for each table.

        No move may overwrite the source of a later one.
        """
        for start in range(0, len(moves), _MAX_MOVED_TOKENS):
            slots = np.array(moves[start : start + _MAX_MOVED_TOKENS]).T
            places = self.device.upload(np.ascontiguousarray(np.divmod(slots, BLOCK_TOKENS)))
            for table, kv in self._kv_by_group:
                (source_blocks, target_blocks), (source_offsets, target_offsets) = places[:, table]
                kv[target_blocks, target_offsets] = kv[source_blocks, source_offsets]

    def advance_states(self, chunks: Sequence[Chunk], state_rows: Sequence[int]) -> None:
        """Queues the recurrent layers over accepted draft tokens.

        `state_rows` says where the pass over their trees kept each token's inputs. The chunks of one
        token come first.
        """
        shape = _shape_of(chunks)
        self._inputs.upload(chunks, shape)
        batch = self._inputs.batch(shape, max_query_length=max(len(chunk.tokens) for chunk in chunks))
        self._decoder.advance_states(batch, self.device.upload(np.array(state_rows, np.int32)))

    def shapes_to_prepare(self, capture: bool) -> Sequence[PassShape]:
        """Returns all the padded shapes if they are to be captured, or else enough to reach every kernel."""
        shapes = self.plan.padded_shapes
        if capture and self.plan.uses_cuda_graphs:
            return shapes
        max_decodes = max((shape.num_decodes for shape in shapes), default=0)
        return [shape for shape in shapes if shape.num_tokens in (*_SIZES_TO_COMPILE, max_decodes)]

    def prepare_shape(self, shape: PassShape, capture: bool) -> None:
        """Compiles the kernels for a padded shape, and may capture its graph.

        Without `capture`, the shape runs eagerly on its first use, and is captured on its second.
        """
        # This pass is all padding, so it writes no KV.
        self._inputs.upload([], shape)
        self.weights.ring.begin_pass()
        self._decoder.forward(self._padded_batch(shape))
        self.weights.ring.end_pass()
        self.device.synchronize()
        if capture and self.plan.uses_cuda_graphs:
            self._capturable_shapes.add(shape)
            self._graph(shape)

    def forget_graphs(self) -> None:
        self._graphs.clear()
        self.device.forget_captures()

    def _create_decoder(self, kv_blocks: Tensor) -> Decoder:
        kv = kv_caches(self._own_kv, self.plan)
        return Decoder(self.plan, self.device.ops, self.weights, self.buffers, kv, kv_blocks)

    @cached_property
    def _kv_by_group(self) -> list[tuple[int, Tensor]]:
        return kv_by_group(self._own_kv, self.plan)

    def _padded(self, shape: PassShape) -> PassShape:
        """Returns the smallest padded shape that can hold this one, or else the shape itself."""
        return next((padded for padded in self.plan.padded_shapes if padded.can_hold(shape)), shape)

    def _graph(self, shape: PassShape) -> Work:
        if shape not in self._graphs:
            forward = partial(self._decoder.forward, self._padded_batch(shape))
            self._graphs[shape] = self.device.capture(forward)
        return self._graphs[shape]

    def _padded_batch(self, shape: PassShape) -> Batch:
        """Returns a batch that is valid for any chunks that the shape can hold."""
        max_query_length = max(shape.num_tokens - shape.num_decodes, 1)
        return self._inputs.batch(shape, max_query_length)


def _shape_of(chunks: Sequence[Chunk]) -> PassShape:
    # The kernels treat any chunk of one token as a decode, even the last token of a prompt.
    lengths = [len(chunk.tokens) for chunk in chunks]
    num_decodes = lengths.count(1)
    return PassShape(
        num_tokens=sum(lengths),
        num_decodes=num_decodes,
        num_prefills=len(chunks) - num_decodes,
        has_trees=any(chunk.tree_slots for chunk in chunks),
    )
