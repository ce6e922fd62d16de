"""The proposers, by the name that a plan has for them in `Speculation.source`."""

from collections.abc import Sequence

from engine.speculation.draft_model import DraftModelProposer
from engine.speculation.drafter import DrafterProposer
from engine.speculation.ngram import NgramProposer
from engine.speculation.planes import PlanesProposer
from engine.speculation.proposer import Proposer, ProposerResources, Target

PROPOSERS: dict[str, type[Proposer]] = {
    "ngram": NgramProposer,
    "planes": PlanesProposer,
    "draft": DraftModelProposer,
    "mtp": DrafterProposer,
}


def create_proposers(targets: Sequence[Target], resources: ProposerResources) -> list[Proposer | None]:
    """Returns the proposer of each level, or None for a level that does not speculate."""
    indices_by_type: dict[type[Proposer], list[int]] = {}
    for index, target in enumerate(targets):
        if speculation := target.level.speculation:
            # The draft model may be an assistant.
            is_drafter = speculation.draft is not None and speculation.draft.spec.drafter is not None
            proposer_type = DrafterProposer if is_drafter else PROPOSERS[speculation.source]
            indices_by_type.setdefault(proposer_type, []).append(index)

    proposers: dict[int, Proposer] = {}
    for proposer_type, indices in indices_by_type.items():
        created = proposer_type.create([targets[index] for index in indices], resources)
        proposers.update(zip(indices, created, strict=True))
    return [proposers.get(index) for index in range(len(targets))]
