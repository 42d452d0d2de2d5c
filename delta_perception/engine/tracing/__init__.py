"""Traces a torch module and lowers it to an execution plan."""

from delta_perception.engine.plan import ExecutionPlan
from delta_perception.engine.tracing import pointwise, windowed
from delta_perception.engine.tracing.builder import PlanBuilder
from delta_perception.engine.tracing.graph import TracedGraph


def build_execution_plan(graph: TracedGraph) -> ExecutionPlan:
    return PlanBuilder(graph, {**pointwise.RULES, **windowed.RULES}).build()
