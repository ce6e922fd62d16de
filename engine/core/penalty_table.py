"""The tokens whose logits a request's penalties, `logit_bias` or `min_tokens` may change."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.core.request import Request

# The columns of the table.
TOKEN_ID, OUTPUT_COUNT, FLAGS, BIAS = range(4)
NUM_COLUMNS = 4
# The flags.
IN_PROMPT = 1
IS_STOP = 2


class PenaltyTable:
    """One sequence's entries, each for another token. They depend only on the request and its output."""

    __slots__ = ("_entries", "_entry_by_token", "_num_output_tokens")

    def __init__(self) -> None:
        self._entries: NDArray[np.int32] | None = None
        self._entry_by_token: dict[int, int] = {}
        self._num_output_tokens = 0

    def entries(self, request: Request, output: list[int], draft_tokens: Iterable[int]) -> NDArray[np.int32]:
        """Returns int32 [entry, column]. The bias is a float32's bits.

        Each draft token gets an entry too, but is not counted, because it differs from row to row.
        """
        if self._entries is None:
            self._entries = np.zeros((0, NUM_COLUMNS), np.int32)
            self._add_request(request)
        new_output = output[self._num_output_tokens :]
        self._num_output_tokens = len(output)
        indices = self._indices_of([*new_output, *draft_tokens])
        for index in indices[: len(new_output)]:
            self._entries[index, OUTPUT_COUNT] += 1
        return self._entries[: len(self._entry_by_token)]

    def _add_request(self, request: Request) -> None:
        params = request.sampling
        prompt_indices = self._indices_of(list(set(request.prompt)) if params.repetition_penalty else [])
        stop_indices = self._indices_of(list(request.stop_ids))
        biased_indices = self._indices_of(list(params.logit_bias))
        assert self._entries is not None
        self._entries[prompt_indices, FLAGS] |= IN_PROMPT
        self._entries[stop_indices, FLAGS] |= IS_STOP
        self._entries.view(np.float32)[biased_indices, BIAS] = list(params.logit_bias.values())

    def _indices_of(self, tokens: Sequence[int]) -> list[int]:
        """Returns each token's entry, which is added if it is new."""
        assert self._entries is not None
        entry_by_token = self._entry_by_token
        num_old_entries = len(entry_by_token)
        indices = [entry_by_token.setdefault(token, len(entry_by_token)) for token in tokens]
        if len(entry_by_token) > len(self._entries):
            self._entries = np.pad(self._entries, ((0, len(entry_by_token)), (0, 0)))
        if len(entry_by_token) > num_old_entries:
            self._entries[indices, TOKEN_ID] = tokens
        return indices
