"""The engine's back ends in the test's own process, as a worker would plan them."""

from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.protocol import Load


def plan_of(settings, context_length=None):
    return plan_load(Load.alone(settings, context_length))


def batching(settings, context_length):
    """Without the check at load."""
    return Batching(plan_of(settings, context_length))
