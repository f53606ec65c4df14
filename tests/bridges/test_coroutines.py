"""A derivative that is suspended between its sweeps gives what an ordinary one does."""

import corpus
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unspool import jit, parallel
from unspool.bridges.operations import TracedOperation
from unspool.bridges.two_passes import TwoPasses
from unspool.dispatch.dispatcher import Dispatcher
from unspool.dispatch.recipes import Recipe
from unspool.staging.steps import choose

SAMPLE = corpus.without_libraries()[::12]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", SAMPLE, ids=lambda case: case.name)
def test_a_program_of_the_corpus_resumes(case):
    rng = np.random.default_rng(0)
    recipe = Recipe(case.function)
    call = Dispatcher(recipe).flattened(case.args(rng), {})
    traced = TracedOperation(recipe, call, shows_writes=True)
    operation, given = traced.operation, traced.first_arguments(call)
    operation.is_loss = False  # A loss would keep its gradient instead.
    passes = TwoPasses(operation, choose(case.wrt, call.structures).places)
    outputs, kept = passes.first(given, None, lasting=False)
    assert kept.history is not None
    seeds = [rng.normal(size=np.shape(outputs[k])) for k in operation.float_outputs]
    resumed, again = (passes.later(passes.pullback, kept, given + seeds, None) for _ in range(2))
    for found, repeated, wanted in zip(
        resumed, again, passes.pullback.run(given + seeds), strict=True
    ):
        assert_array_equal(found, repeated)
        assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max(initial=0))


def test_a_saved_history_leaves_no_dirt_among_the_zeroed_buffers():
    def chain(x, steps):
        y = x[0]
        for _ in range(steps):
            y = np.sin(y) * x[1]
        return x * y

    def scatter(index):
        counts = np.zeros(8, np.int64)
        for i in parallel(len(index)):
            counts[index[i]] += 1
        return counts

    recipe, x = Recipe(chain), np.array([0.5, 1.2])
    call = Dispatcher(recipe).flattened((x, 5), {})
    traced = TracedOperation(recipe, call, shows_writes=True)
    passes, given = TwoPasses(traced.operation, (0,)), traced.first_arguments(call)
    counted, index = jit(scatter), np.arange(2**20) % 8
    counted(index)  # Its private copy goes back to the pool as zeros.
    for _, kept in [passes.first(given, None, lasting=False) for _ in range(50)]:
        passes.later(passes.pullback, kept, [*given, x], None)
    assert_array_equal(counted(index), np.bincount(index))
