"""The draft tokens of one sequence, as a tree. A chain is a tree without branches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.step import Chunk
from engine.sampling.sampler import Candidate
from engine.speculation.acceptance import AcceptanceStats


@dataclass(slots=True, eq=False)
class Node:
    """A draft token, or the root, which is the sequence's own last token."""

    tokens: tuple[int, ...]
    """The draft tokens from the root to here."""
    chance: float
    """The estimated chance that the target accepts all of them."""
    parent_slots: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()
    """For each node on the path, how far after the root's its KV is. Empty until a pass computes it."""
    children: dict[int, "Node"] = field(default_factory=dict)
    candidates: Sequence[Candidate] | None = None
    """What a draft pass found could come next. None until one has expanded this node."""

    @property
    def depth(self) -> int:
        return len(self.tokens)

    def with_descendants(self) -> Iterator["Node"]:
        """Yields each node before its children."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()


def _new_root() -> Node:
    return Node(tokens=(), chance=1, slots=(0,))


@dataclass(slots=True, eq=False)
class Draft:
    """It lasts from step to step, for as long as its sequence is drafted for."""

    chunk: Chunk
    """The sequence's decode in this step."""
    root: Node = field(default_factory=_new_root)
    nodes: list[Node] = field(default_factory=list)
    """All but the root. No node comes before its parent."""
    num_used_slots: int = 0
    """The root's slot is not counted."""
    first_state_row: int = 0
    to_verify: dict[Node, Chunk] = field(default_factory=dict)
    """The nodes that this step's forward pass verifies, in the order of their rows."""
    first_choice_chance: float = 0
    """The estimated chance that the likeliest next token is accepted, given that those before it are."""
    category: int = 0
    """A proposer may sort its drafts into categories, whose acceptance is measured separately."""
    stats_by_category: defaultdict[int, AcceptanceStats] = field(
        default_factory=lambda: defaultdict(AcceptanceStats)
    )
    """The acceptance that was measured for this sequence."""
    _kept_blocks: list[int] = field(default_factory=list)

    @property
    def num_free_slots(self) -> int:
        return self.chunk.num_lookahead_slots - self.num_used_slots

    def add_child(self, parent: Node, token: int, chance: float) -> Node:
        """`chance` is given that the parent is accepted."""
        child = Node((*parent.tokens, token), parent.chance * chance, parent_slots=parent.slots)
        parent.children[token] = child
        self.nodes.append(child)
        return child

    def is_terminal(self, node: Node) -> bool:
        """Whether no token is sampled after this one, so that it needs no row in any pass."""
        if node.depth > self.chunk.max_draft_depth:
            return True
        return bool(node.tokens) and node.tokens[-1] in self.chunk.request.stop_ids

    def give_slot(self, node: Node) -> None:
        """Slots only rise, so they rise along every path."""
        self.num_used_slots += 1
        node.slots = (*node.parent_slots, self.num_used_slots)

    def chunk_of(self, node: Node) -> Chunk:
        """Returns the decode that would come next if the node were accepted."""
        chunk = self.chunk
        return Chunk(
            request=chunk.request,
            start=chunk.start + node.depth,
            tokens=list(node.tokens[-1:]) or chunk.tokens,
            block_table=chunk.block_table,
            output=chunk.output,
            grammar_matcher=chunk.grammar_matcher,
            penalty_table=chunk.penalty_table,
            draft_tokens=node.tokens,
            tree_slots=node.slots if chunk.may_branch else (),
            first_state_row=self.first_state_row,
            state_blocks=chunk.state_blocks,
            state_position=chunk.state_position,
            window_tables=chunk.window_tables,
        )

    def likeliest_path(self) -> list[Node]:
        """Returns what the draft model alone would have generated: each node's first child in turn."""
        path = [self.root]
        while path[-1].children:
            path.append(next(iter(path[-1].children.values())))
        return path

    def continue_from(self, chunk: Chunk) -> None:
        """Moves on to the next step's decode. It drops the kept nodes if their blocks have been taken."""
        self.chunk = chunk
        self.to_verify = {}
        if self.nodes and (self.num_free_slots < 0 or self._used_blocks(chunk.start) != self._kept_blocks):
            self.clear()

    def clear(self) -> None:
        self.root = _new_root()
        self.nodes = []
        self.num_used_slots = 0

    def keep_subtree(self, root: Node) -> list[int]:
        """Makes an expanded node the root, and drops the other branches.

        Returns the slot that each new slot's KV was in, starting with the root's.
        """
        subtree = list(root.with_descendants())
        old_slots = sorted(node.slots[-1] for node in subtree if node.slots)
        new_slot_of = {old: new for new, old in enumerate(old_slots)}
        depth = root.depth
        root_chance = root.chance
        for node in subtree:
            node.tokens = node.tokens[depth:]
            node.chance /= root_chance
            node.parent_slots = tuple(new_slot_of[slot] for slot in node.parent_slots[depth:])
            node.slots = tuple(new_slot_of[slot] for slot in node.slots[depth:])
        self.root = root
        self.nodes = subtree[1:]
        self.num_used_slots = len(old_slots) - 1
        self._kept_blocks = self._used_blocks(self.chunk.start + depth)
        return old_slots

    def _used_blocks(self, root_position: int) -> list[int]:
        indexes = range(root_position // BLOCK_TOKENS, blocks_for(root_position + 1 + self.num_used_slots))
        return [block for index in indexes for block in self.chunk.blocks_at(index)]
