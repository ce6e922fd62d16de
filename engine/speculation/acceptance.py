"""Running estimates of how often draft tokens are accepted."""

from dataclasses import dataclass

# The prior weighs as much as this many measured tokens.
_PRIOR_TOKENS = 32
# A measurement loses its weight over about this many later tokens.
_MEMORY_TOKENS = 400


@dataclass(slots=True)
class AcceptanceStats:
    num_accepted: float = 0
    num_drafted: float = 0

    def rate(self, prior: float) -> float:
        return (self.num_accepted + _PRIOR_TOKENS * prior) / (self.num_drafted + _PRIOR_TOKENS)

    def add(self, num_accepted: int, num_drafted: int) -> None:
        self.decay(num_drafted)
        self.num_accepted += num_accepted
        self.num_drafted += num_drafted

    def decay(self, num_tokens: int) -> None:
        """Lowers the weight of what was measured, as if so many more tokens had been drafted."""
        factor = (1 - 1 / _MEMORY_TOKENS) ** num_tokens
        self.num_accepted *= factor
        self.num_drafted *= factor
