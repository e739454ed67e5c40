"""Keeps count of what a grammar will cost the engine to compile, in walks of the vocabulary."""

from dataclasses import dataclass

from io_processing.grammar.schema import Fault, Path, Schema


@dataclass
class Budget:
    allowance: int  # for any one constraint of a schema that is not strict
    spent: int = 0
    highest: int = 0
    costliest: Fault | None = None  # of the constraints that must not be loosened

    def affords(self, schema: Schema, path: Path, cost: int) -> bool:
        if not schema.strict and cost > self.allowance:
            schema.give_up(path, "it is too costly to enforce")
            return False
        self.spent += cost
        if schema.strict and cost > self.highest:
            self.highest, self.costliest = cost, schema.fault(path, "it is too costly to enforce")
        return True
