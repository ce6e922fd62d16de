"""From settings to a plan, and from a plan to a loaded engine."""

from tqdm import tqdm

from engine.core.errors import ModelError
from engine.core.plan import Plan
from engine.core.settings import EngineSettings
from engine.device.discovery import describe, find_device, open_device
from engine.engine import Engine
from engine.models.config import is_shape, read_spec
from engine.planning.host_memory import check_host_memory, usable_host_memory
from engine.planning.planner import make_plan
from engine.runner.runner import Runner
from engine.weights.checkpoint import Checkpoint
from engine.weights.loader import Progress, WeightSource
from engine.weights.synthetic import SyntheticWeights


def plan_here(settings: EngineSettings, card_share: float = 1) -> Plan:
    """The plan for this machine. Reads only config.json, and refuses what cannot load."""
    if is_shape(settings.model) and not settings.synthetic:
        raise ModelError(f"{settings.model} is a built-in shape with no weights; add --synthetic.")
    plan = make_plan(read_spec(settings.model), describe(find_device(settings.device), card_share), settings)
    check_host_memory(plan, *usable_host_memory())
    return plan


def load_engine(settings: EngineSettings, plan: Plan, progress: Progress = tqdm) -> Engine:
    check_host_memory(plan, *usable_host_memory())  # again, since a download may lie between plan and load
    where = find_device(settings.device)
    source: WeightSource
    source = SyntheticWeights(where) if settings.synthetic else Checkpoint(settings.model, plan.spec)
    return Engine(plan, Runner(plan, open_device(where, plan.hardware), source, progress))
