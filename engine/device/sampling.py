"""Sampling, penalties and grammar masks in plain torch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.core.penalty_table import BIAS, FLAGS, IN_PROMPT, IS_STOP, OUTPUT_COUNT, TOKEN_ID
from engine.device.batch import Penalties, SamplingMetadata

# MurmurHash3's multipliers, as int32.
_MURMUR_FIRST = 0x85EBCA6B - 2**32
_MURMUR_SECOND = 0xC2B2AE35 - 2**32


def apply_grammar_mask(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """`masks` is int32 [row, word], with a bit for each token id."""
    bit_positions = torch.arange(32, dtype=torch.int32, device=masks.device)
    for row, mask in zip(rows.tolist(), masks, strict=True):
        allowed = ((mask[:, None] >> bit_positions) & 1).flatten()
        allowed = functional.pad(allowed, (0, logits.shape[1] - len(allowed)))
        logits[row].masked_fill_(allowed == 0, -torch.inf)


def apply_penalties(logits: Tensor, penalties: Penalties) -> Tensor:
    originals = logits.new_empty(len(penalties.rows), penalties.max_entries)
    for index, (row, entries, bans_stops) in enumerate(_known_entries(logits, penalties)):
        repetition, presence, frequency = penalties.strengths[index]
        token_ids = entries[:, TOKEN_ID]
        counts = entries[:, OUTPUT_COUNT] + (token_ids[:, None] == penalties.draft_tokens[index]).sum(1)
        values = row[token_ids]
        originals[index, : len(values)] = values

        is_seen = (counts > 0) | (entries[:, FLAGS] & IN_PROMPT > 0)
        values = torch.where(
            is_seen, torch.where(values > 0, values / repetition, values * repetition), values
        )
        values += entries[:, BIAS].view(torch.float32) - frequency * counts - presence * (counts > 0)
        if bans_stops:
            values += torch.where(entries[:, FLAGS] & IS_STOP > 0, -torch.inf, 0)
        row[token_ids] = values
    return originals


def undo_penalties(logits: Tensor, penalties: Penalties, originals: Tensor) -> None:
    for index, (row, entries, _) in enumerate(_known_entries(logits, penalties)):
        row[entries[:, TOKEN_ID]] = originals[index, : len(entries)]


def _known_entries(logits: Tensor, penalties: Penalties) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Yields each row of logits, its entries, and whether it bans stop ids."""
    for row, first_entry, num_entries, bans_stops in penalties.rows.tolist():
        entries = penalties.entries[first_entry : first_entry + num_entries]
        # A draft model's vocabulary may lack the last few ids, and a config may name any stop id.
        is_known = (entries[:, TOKEN_ID] >= 0) & (entries[:, TOKEN_ID] < logits.shape[1])
        yield logits[row], entries[is_known], bool(bans_stops)


def best_tokens(logits: Tensor, metadata: SamplingMetadata, count: int) -> tuple[Tensor, Tensor]:
    """A token's score is `logit + temperature * Gumbel noise`. The best is an exact sample of the softmax."""
    tokens = logits.new_empty((len(logits), count), dtype=torch.int64)
    best_scores = logits.new_empty((len(logits), count))
    for index, (row, controls) in enumerate(zip(logits, metadata.controls.tolist(), strict=True)):
        temperature, top_k, top_p, log_min_p = controls
        scores = row
        if temperature > 0:
            scores = row + temperature * gumbel_noise(metadata.keys[index], len(row))
            scores.masked_fill_(row < _min_kept_logit(row, temperature, top_k, top_p, log_min_p), -torch.inf)
        # Of equal scores, `max` takes the first, as the kernel does.
        best_scores[index], best_ids = scores.max(0, keepdim=True) if count == 1 else scores.topk(count)
        # A comparison with NaN is false too.
        is_valid = row.max() < torch.inf
        tokens[index] = torch.where(is_valid, best_ids, -1)
    return tokens, best_scores


def gumbel_noise(key: Tensor, vocab_size: int) -> Tensor:
    """Returns a value for each token id, which depends only on the key and that id."""
    bits = torch.arange(vocab_size, dtype=torch.int32, device=key.device)
    for word in key.int():
        # This is MurmurHash3's 32-bit finaliser. The multiplications wrap around.
        bits ^= word
        _xor_shift(bits, 16).mul_(_MURMUR_FIRST)
        _xor_shift(bits, 13).mul_(_MURMUR_SECOND)
        _xor_shift(bits, 16)
    uniform = bits.view(torch.uint32).float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    """Computes `bits ^= bits >> shift` as if the integers were unsigned."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << (32 - shift)) - 1))


def _sort_descending(row: Tensor) -> Tensor:
    if row.is_cpu:
        # NumPy sorts with SIMD, about twenty times as fast as torch does.
        return torch.from_numpy(np.sort(row.numpy())).flip(0)
    return row.sort(descending=True).values


def _min_kept_logit(row: Tensor, temperature: float, top_k: float, top_p: float, log_min_p: float) -> Tensor:
    """Applies top-k, then top-p, then min-p. Equal logits are all kept, or all dropped."""
    min_p_cutoff = row.max() + temperature * log_min_p
    if top_k >= len(row) and top_p >= 1:
        return min_p_cutoff

    ranked = _sort_descending(row)
    last_kept = torch.tensor(int(top_k) - 1, device=row.device)
    ranked = ranked.masked_fill(ranked < ranked[int(top_k) - 1], -torch.inf)
    if top_p < 1:
        cumulative = torch.softmax((ranked - ranked[0]) / temperature, dim=0).cumsum(0)
        last_kept = last_kept.minimum((cumulative < top_p).sum())
    return min_p_cutoff.maximum(ranked.take(last_kept))
