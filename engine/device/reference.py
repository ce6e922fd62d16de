"""The operations of a pass in plain torch. They define what the kernels must compute.

They serve on the CPU and on GPUs too old for Triton. Each writes into `out` or works in place.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.planes import slice_weights
from engine.core.quantisation import LARGEST_FP8
from engine.core.spec import Activation
from engine.device import delta, experts, packed, quantised
from engine.device.batch import Batch, SamplingMetadata
from engine.device.delta import DeltaLayer
from engine.device.experts import ExpertMatrices, ExpertSlotTable, Routing
from engine.device.packed import Packed
from engine.device.quantised import Quantised

_LOW_32 = 0xFFFFFFFF


class Ops:
    def move(self, source: Tensor, out: Tensor) -> None:
        """Copy a small contiguous tensor. Either end may be pinned host memory."""
        out.copy_(source, non_blocking=True)

    def gather_rows(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        """`table` is on the device or in pinned host memory."""
        self.gather_on_host(table, rows, out)

    def gather_on_host(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        """Like `gather_rows`, for a table that the device cannot read."""
        out.copy_(table.index_select(0, rows.to(table.device)))

    def ignores_tiling(self, x: Tensor) -> bool:
        """Whether `linear` gives this input the same bits however the matrix is cut into rows."""
        return False

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """out = x @ weight.T + bias, where `out` has the type of `x` or is float32."""
        if out.dtype != x.dtype and x.is_cuda:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
            if bias is not None:
                out += bias
        elif out.dtype != x.dtype:
            product = functional.linear(x, weight, bias)
            if x.dtype == torch.float16 and not product.isfinite().all():  # the CPU has no wider output
                product = functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
            out.copy_(product)
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def unpack(self, weight: Packed | Quantised, out: Tensor) -> None:
        if isinstance(weight, Packed):
            packed.unpack(weight, out)
        else:
            quantised.dequantise(weight, out)

    def linear_packed(
        self,
        x: Tensor,
        weight: Packed | Quantised,
        bias: Tensor | None,
        out: Tensor,
        scratch: Tensor,
        cut_rows: int,
    ) -> None:
        """`linear` by packed or quantised rows. They pass through `scratch`, `cut_rows` at a time."""
        rows, columns = weight.shape
        for first in range(0, rows, cut_rows):
            cut = slice(first, min(first + cut_rows, rows))
            values = scratch[: (cut.stop - first) * columns].view(-1, columns)
            self.unpack(weight.rows(cut), values)
            self.linear(x, values, None if bias is None else bias[cut], out[:, cut])

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, scale: Tensor, epsilon: float, out: Tensor
    ) -> None:
        """Add `branch` to `residual`, and write the sum's RMS norm."""
        if branch is not None:
            residual += branch
        out.copy_(_norm(residual, scale, epsilon))

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def gate(self, gate_up: Tensor, activation: Activation) -> None:
        """Replace the first half of each row with activation(first half) * second half."""
        gate, up = gate_up.chunk(2, dim=1)
        if activation == "silu":
            functional.silu(gate, inplace=True).mul_(up)
        else:
            torch.ops.aten.gelu_(gate, approximate="tanh").mul_(up)

    def gate_by_sigmoid(self, x: Tensor, gates: Tensor) -> None:
        """Spoils the gates."""
        x.mul_(gates.sigmoid_())

    def norm_and_gate(self, x: Tensor, gates: Tensor, scale: Tensor, epsilon: float) -> None:
        """Replace each head of `x` with its RMS norm times silu(gates)."""
        normed = _norm(x.view(len(x), -1, len(scale)).float(), scale, epsilon)
        x.copy_(normed.flatten(1) * functional.silu(gates.float()))

    def rotations(self, positions: Tensor, frequencies: Tensor, factor: float, out: Tensor) -> None:
        """out[token] = factor * (cosines, sines)"""
        angles = positions[:, None] * frequencies
        torch.cos(angles, out=out[:, 0])
        torch.sin(angles, out=out[:, 1])
        if factor != 1:
            out *= factor

    def rotate_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: Tensor | None, epsilon: float, slots: Tensor, kv: Tensor
    ) -> None:
        """Apply head norms and RoPE to queries, in place, and to keys. Write keys and values to their slots.

        `norms` is the queries' scale followed by the keys'. `kv` is [block, 2, KV head, token, head size].
        If it is of bytes, they are float8 e4m3. What of a head `rotations` do not reach stays unturned.
        """
        _, _, kv_heads, _, size = kv.shape
        heads = qkv.view(len(qkv), -1, size)
        query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            key = _norm(key.float(), norms[size:], epsilon)
        query.copy_(
            _rotate(query if norms is None else _norm(query.float(), norms[:size], epsilon), rotations)
        )
        real = slots >= 0
        slots, pairs = slots[real], torch.stack([_rotate(key, rotations), value], dim=1)[real]
        stored = _to_fp8(pairs) if kv.dtype == torch.uint8 else pairs.to(kv.dtype)
        kv[slots // BLOCK_TOKENS, :, :, slots % BLOCK_TOKENS] = stored

    def attend(
        self, qkv: Tensor, kv: Tensor, batch: Batch, window: int | None, scale: float, out: Tensor
    ) -> None:
        """Causal attention of each chunk's queries over its sequence's blocks."""
        _, _, kv_heads, _, size = kv.shape
        columns = (batch.last_rows, batch.counts, batch.lengths, batch.table_starts)
        for last_row, count, length, table_start in zip(*(each.tolist() for each in columns), strict=True):
            rows = slice(last_row + 1 - count, last_row + 1)
            if length == 0:
                out[rows] = 0
                continue
            blocks = batch.block_tables[table_start : table_start + blocks_for(length)]
            # The query heads that share a KV head form one batch entry: [KV head, group, token, size].
            query = qkv[rows, : out.shape[1]].view(count, kv_heads, -1, size).permute(1, 2, 0, 3)
            cached = kv.index_select(0, blocks).permute(1, 2, 0, 3, 4).reshape(2, kv_heads, 1, -1, size)
            if kv.dtype == torch.uint8:
                cached = cached.view(torch.float8_e4m3fn).to(qkv.dtype)
            key, value = cached[:, :, :, :length].expand(-1, -1, query.shape[1], -1, -1)
            visible = torch.ones(count, length, dtype=torch.bool, device=kv.device).tril_(length - count)
            if window is not None:
                visible.triu_(length - count - window + 1)
            attended = functional.scaled_dot_product_attention(query, key, value, visible, scale=scale)
            out[rows] = attended.permute(2, 0, 1, 3).reshape(count, -1)

    def gated_delta_rule(self, inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
        """The gated delta rule over each run. `inputs` has rows like the tape's."""
        delta.gated_delta_rule(inputs, layer, batch, out)

    def route(self, scores: Tensor, slots: Tensor, normalised: bool, routing: Routing) -> None:
        """Give each token that has a KV slot its best experts, and their shares of the softmax."""
        scores, active = scores[:, : len(routing.counts)], routing.chosen.shape[1]
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :active]
        shares = scores.softmax(1).gather(1, chosen)
        routing.shares.copy_(shares / shares.sum(1, keepdim=True) if normalised else shares)
        flat = routing.chosen.copy_(chosen.masked_fill(slots[:, None] < 0, -1)).flatten()
        counts = routing.counts.copy_((flat + 1).bincount(minlength=len(routing.counts) + 1)[1:]).tolist()
        pairs = flat.argsort(stable=True)[len(flat) - sum(counts) :]
        for members, own in zip(routing.members, pairs.split(counts), strict=True):
            members[: len(own)] = own

    def admit(self, ledger: ExpertSlotTable, layer: int, counts: Tensor | None, passing: bool) -> None:
        """Give the layer's experts that have pairs the slots that have gone unused for longest.

        Without counts all its experts get one, and the layer before keeps its own, since it may be running.
        Newcomers that are `passing` will be the first to go.
        """
        experts.admit(ledger, layer, counts, passing)

    def empty_slots(self, ledger: ExpertSlotTable, closed: int) -> None:
        """The first few will not be used again."""
        ledger.places.fill_(-1)
        ledger.owners.fill_(-1)
        ledger.stamps.fill_(experts.EMPTY)[:closed].fill_(experts.CLOSED)

    def fetch(self, records: Tensor, slots: Tensor, places: Tensor, missed: Tensor) -> None:
        """Copy in the experts that `admit` missed. `records` is in pinned host memory."""
        count, *listed = missed.tolist()
        for expert in listed[:count]:
            slots[int(places[expert])].copy_(records[expert], non_blocking=True)

    def linear_experts(self, x: Tensor, matrices: ExpertMatrices, routing: Routing, out: Tensor) -> None:
        """For each pair, its input times its expert's matrix. `x` has a row for each token, or each pair."""
        for expert, count in enumerate(routing.counts.tolist()):
            if not count:
                continue
            pairs, weight = routing.members[expert, :count], matrices.of(expert)
            inputs, result = x[pairs // (len(out) // len(x))], out.new_empty(count, out.shape[1])
            # Raw and packed rows are cut alike, so that they round alike.
            cut_rows = max(slice_weights(x.is_cpu) // x.shape[1] // 16, 1) * 16
            if isinstance(weight, Tensor):
                for rows, part in zip(weight.split(cut_rows), result.split(cut_rows, dim=1), strict=True):
                    self.linear(inputs, rows, None, part)
            else:
                self.linear_packed(inputs, weight, None, result, x.new_empty(cut_rows * x.shape[1]), cut_rows)
            out[pairs] = result

    def combine(self, results: Tensor, routing: Routing, gates: Tensor | None, out: Tensor) -> None:
        """Each token's results by their shares. Given gates, add what `out` holds times their sigmoid."""
        out.zero_() if gates is None else out.mul_(gates[:, None].sigmoid())
        for rank, result in enumerate(results.view(*routing.chosen.shape, -1).unbind(1)):
            out += result.masked_fill(routing.chosen[:, rank, None] < 0, 0) * routing.shares[:, rank, None]

    def apply_grammar_mask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In each of these rows, set to -inf the logits whose bit in its int32 mask is clear or missing."""
        places = torch.arange(32, dtype=torch.int32, device=masks.device)
        for row, mask in zip(rows.tolist(), masks, strict=True):
            allowed = (mask[:, None] >> places & 1).flatten()
            logits[row].masked_fill_(
                functional.pad(allowed, (0, logits.shape[1] - len(allowed))) == 0, -torch.inf
            )

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> Tensor:
        """Each row's token, or -1 if the row holds NaN or +inf.

        The token is the best of logit + temperature * Gumbel noise, which samples the softmax exactly.
        """
        tokens = []
        for row, key, (temperature, *filters) in zip(
            logits, draws.keys, draws.controls.tolist(), strict=True
        ):
            scores = row
            if temperature > 0:
                scores = row + temperature * gumbel_noise(key, len(row))
                scores.masked_fill_(row < _cutoff(row, temperature, *filters), -torch.inf)
            tokens.append(torch.where(row.max() < torch.inf, scores.argmax(), -1))
        return torch.stack(tokens)


def gumbel_noise(key: Tensor, count: int) -> Tensor:
    """One value for each token id, a pure function of the key and that id."""
    bits = torch.arange(count, device=key.device)
    for word in key.long():
        # MurmurHash3's 32-bit finaliser.
        bits = (bits ^ word) & _LOW_32
        bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32
        bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32
        bits ^= bits >> 16
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _cutoff(row: Tensor, temperature: float, top_k: float, top_p: float, log_min_p: float) -> Tensor:
    """The lowest logit that top-k, then top-p, then min-p keep. Equal logits share their fate."""
    cutoff = row.max() + temperature * log_min_p
    if top_k >= len(row) and top_p >= 1:
        return cutoff
    ranked = row.sort(descending=True).values
    ranked = ranked.masked_fill(ranked < ranked[int(top_k) - 1], -torch.inf)
    last = torch.tensor(int(top_k) - 1, device=row.device)
    if top_p < 1:
        mass = torch.softmax((ranked - ranked[0]) / temperature, dim=0).cumsum(0)
        last = last.minimum((mass < top_p).sum())
    return cutoff.maximum(ranked.take(last))


def _to_fp8(values: Tensor) -> Tensor:
    """Through float16, as the kernel rounds. What is too large saturates."""
    halves = (values.clamp(-LARGEST_FP8, LARGEST_FP8) / 256).half()
    return (halves * 256).to(torch.float8_e4m3fn).view(torch.uint8)


def _norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * scale


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    cos, sin = rotations.chunk(2, dim=1)
    low, high, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
