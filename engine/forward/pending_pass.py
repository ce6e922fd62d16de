"""A forward pass that is queued on the device, and the sampling that follows it."""

from collections.abc import Sequence

from torch import Tensor

from engine.core.events import PromptLogprobs, Token
from engine.core.step import Chunk
from engine.device.base import Event
from engine.forward.model_forward import ModelForward
from engine.sampling.logprobs import PromptScorer
from engine.sampling.masks import GrammarMasks
from engine.sampling.sampler import CandidateSearch, Sampling


class PendingPass:
    """Making one queues the forward pass. Then call `queue_sampling`, and then wait for the results.

    Sampling is a separate call, because penalties depend on the output so far. For a step that runs
    ahead, that is known only after the previous step is committed.

    The model's device must be active during each call.
    """

    _sampling: Sampling

    def __init__(
        self,
        model: ModelForward,
        chunks: Sequence[Chunk],
        expected_s: float,
        input_tokens: Tensor | None = None,
    ) -> None:
        """`expected_s` is about how long the pass takes, and bounds the wait for grammar masks."""
        self._device = model.device
        self._chunks = chunks
        self._masks = GrammarMasks(model.device, chunks, expected_s)
        self._scorer = None
        if any(chunk.needs_prompt_logprobs for chunk in chunks):
            self._scorer = PromptScorer(model.device, chunks)

        # Grammar masks are computed on other threads while the device works. A graph launches at
        # once, so it goes first. Launching kernel by kernel is slow, so then the masks start first.
        if self._masks.are_needed and (self._scorer or not model.uses_graph_for(chunks)):
            self._masks.start()
            self._logits = self._queue_forward(model, input_tokens)
        else:
            self._logits = self._queue_forward(model, input_tokens)
            self._masks.start()

    @property
    def end_event(self) -> Event:
        """The device reaches this event when the sampled tokens are on the host."""
        return self._sampling.end_event

    def queue_sampling(self) -> Tensor:
        """Returns the tensor on the device that will hold each chunk's sampled token."""
        self._sampling = Sampling(self._device, self._logits, self._chunks, self._masks.wait())
        return self._sampling.token_ids

    def queue_candidates(self) -> CandidateSearch:
        """A draft pass calls this instead of `queue_sampling`."""
        return CandidateSearch(self._device, self._logits, self._chunks, self._masks.wait())

    def wait_for_tokens(self) -> list[list[Token] | None]:
        """Returns each chunk's token, as `StepResult.tokens` describes it."""
        return self._sampling.wait()

    def wait_for_prompt_logprobs(self) -> dict[str, PromptLogprobs | None]:
        return self._scorer.wait() if self._scorer else {}

    def _queue_forward(self, model: ModelForward, input_tokens: Tensor | None) -> Tensor:
        scorer = self._scorer.add_slice if self._scorer else None
        return model.run(self._chunks, input_tokens, scorer)
