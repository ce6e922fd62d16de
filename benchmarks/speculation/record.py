"""The trees that real weights drafted, and how far the model accepted each. `acceptance.py` records them."""

import json
import lzma
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path

RECORDS_DIR = Path(__file__).with_name("records")


@dataclass(frozen=True)
class RecordedPass:
    """Node 0 is the root, and node n is entry `n - 1` of the lists. Siblings come likeliest first."""

    parents: list[int]
    chances: list[float]
    """Each node's estimated chance, given that its parent is accepted."""
    last_accepted: int
    """The deepest node that the model's own tokens reach."""
    num_tokens: int
    """What the response gained from the pass."""
    ends_response: bool

    @cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in range(len(self.parents) + 1)]
        for child, parent in enumerate(self.parents, start=1):
            children[parent].append(child)
        return children

    @cached_property
    def accepted_children(self) -> dict[int, int]:
        """The path of the model's own tokens, as each node's next."""
        child_by_parent = {}
        node = self.last_accepted
        while node:
            parent = self.parents[node - 1]
            child_by_parent[parent] = node
            node = parent
        return child_by_parent


@dataclass(frozen=True, slots=True)
class Record:
    model: str
    bits: float
    """What the draft reads for each weight, with its scales."""
    temperature: float
    depth: int
    """The value of --draft-tokens."""
    agreement: float
    """How often the draft's likeliest token was the model's."""
    passes: list[RecordedPass]

    @property
    def num_tokens(self) -> int:
        return sum(each.num_tokens for each in self.passes)

    @property
    def whole_passes(self) -> list[RecordedPass]:
        """The passes that the end of a response did not cut short."""
        return [each for each in self.passes if not each.ends_response]

    def save(self) -> None:
        name = f"{Path(self.model).name}-{self.bits:.2f}-{self.temperature:g}.json.xz"
        (RECORDS_DIR / name).write_bytes(lzma.compress(json.dumps(asdict(self)).encode()))


@cache
def load_records() -> list[Record]:
    records = []
    for path in sorted(RECORDS_DIR.glob("*.json.xz")):
        fields = json.loads(lzma.decompress(path.read_bytes()))
        fields["passes"] = [RecordedPass(**each) for each in fields["passes"]]
        records.append(Record(**fields))
    return records
