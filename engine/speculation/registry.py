"""The proposers, by the name that a plan has for them in `Speculation.source`."""

from collections.abc import Sequence

from engine.speculation.draft_model import DraftModelProposer
from engine.speculation.ngram import NgramProposer
from engine.speculation.planes import PlanesProposer
from engine.speculation.proposer import Proposer, ProposerResources, Target

PROPOSERS: dict[str, type[Proposer]] = {
    "ngram": NgramProposer,
    "planes": PlanesProposer,
    "draft": DraftModelProposer,
}


def create_proposers(targets: Sequence[Target], resources: ProposerResources) -> list[Proposer | None]:
    """Returns the proposer of each level, or None for a level that does not speculate."""
    indices_by_source: dict[str, list[int]] = {}
    for index, target in enumerate(targets):
        if speculation := target.level.speculation:
            indices_by_source.setdefault(speculation.source, []).append(index)

    proposers: dict[int, Proposer] = {}
    for source, indices in indices_by_source.items():
        created = PROPOSERS[source].create([targets[index] for index in indices], resources)
        proposers.update(zip(indices, created, strict=True))
    return [proposers.get(index) for index in range(len(targets))]
