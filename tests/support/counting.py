"""Measuring the work of a call without a clock."""

from unspool.backends.interpreter import Interpreter
from unspool.dispatch.stages import Variant


class _Counter(Interpreter):
    steps = 0

    def execute(self, op, operands):
        self.steps += 1
        return super().execute(op, operands)


def counted(compiled, *arrays, seeds=()):
    """The results of a function of arrays as the IR yields them, and the operations that it ran."""
    specialization, given = compiled._dispatcher.find(arrays, {})
    function, counter = specialization.program.stage.finished(Variant()), _Counter()
    return counter.block(function.body, [*given, *seeds]), counter.steps
