"""What PyTorch's forward pass keeps for its backward pass."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.bridged import clipped, count_sweeps, orbit, roughness, with_callbacks
from support.diagnostics import Refusal

import unspool

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from unspool.bridges import reservations  # noqa: E402
from unspool.torch import function  # noqa: E402

same = torch.testing.assert_close
rough, orbited = function(roughness), function(orbit)


def start(count=7):
    return torch.linspace(0.1, 0.7, count, dtype=torch.float64, requires_grad=True)


def orbit_in_torch(x, count):
    state, total = x, 0.0
    for _ in range(count):
        state = state.sin() * x + state.flip(0)
        total = total + state[0]
    return state, total


def slopes(f, x, count=4, **options):
    state, total, *_ = f(x, count)
    return torch.autograd.grad(state.square().sum() + 3 * total, x, **options)[0]


def held_bytes():
    return reservations._held[None]


def test_a_loss_takes_one_run_whatever_its_cotangent(monkeypatch):
    x, sweeps = start(), count_sweeps(monkeypatch)
    loss = rough(x, 2.0, 1)
    found = [torch.autograd.grad(k * loss, x, retain_graph=k != 3)[0] for k in (1, -2, 3)]
    assert sweeps == ["forward"]
    wanted = torch.from_numpy(unspool.grad(roughness)(x.detach().numpy(), 2.0, 1))
    same(found, [wanted, -2 * wanted, 3 * wanted])
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


@pytest.mark.parametrize("count", [7, 10_000], ids=["small", "large"])
def test_repeated_calls_agree_with_the_first(count):
    """Small ones take a shorter path once they have been seen."""
    gain = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    x, found = start(count), []
    for factor in (1, 1, 3, 1):
        loss = rough(x, gain, 1)
        found.append([loss, *(g / factor for g in torch.autograd.grad(factor * loss, (x, gain)))])
    same(found[1:], found[:1] * 3)
    loss = rough(x, gain, 1)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match=r"version \d+.*set_detect_anomaly"):
        loss.backward()


def test_repeated_small_calls_with_an_array_result():
    x, gain = start(), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    cubed = function(lambda shift, x, gain: gain * x**3 + shift)
    for _ in range(3):
        found, wanted = cubed(0.5, x, gain), gain * x**3 + 0.5
        same(*([y, *torch.autograd.grad(y.sum(), (x, gain))] for y in (found, wanted)))
    (first,) = torch.autograd.grad(cubed(0.5, x, gain).sum(), x, create_graph=True)
    same(torch.autograd.grad(first.sum(), x)[0], 6 * gain * x)


def test_pytorchs_own_checkpointing():
    def model(x):
        return orbited(x, 4)[0].sum() + 2 * rough(x, 2.0, 1)

    x = start()
    wanted = torch.autograd.grad(model(x), x)
    same(torch.autograd.grad(checkpoint(model, x, use_reentrant=False), x), wanted)


def test_a_zero_cotangent_wins_over_an_infinite_slope():
    x = torch.zeros((), requires_grad=True)
    (0 * function(math.sqrt)(x)).backward()
    assert x.grad == 0


def test_a_rule_sees_the_true_cotangent_of_a_loss():
    x = torch.ones((), requires_grad=True)
    (5 * function(lambda x: clipped(2 * x))(x)).backward()
    assert x.grad == 2


def test_a_gradient_that_fails_is_for_the_backward_pass_to_report():
    def through_python(x):
        return unspool.callback(np.sin, x, like=x).sum()

    loss = function(through_python)(start())
    same(loss, start().sin().sum())
    with Refusal(unspool.CompileError, at="unspool.callback(np.sin", hint="`custom_gradient`"):
        loss.backward()


def test_the_backward_pass_resumes_the_forward_pass(monkeypatch):
    x, sweeps = start(), count_sweeps(monkeypatch)
    same(slopes(orbited, x), slopes(orbit_in_torch, x))
    assert sweeps == ["forward", "resumed"]


def test_a_second_backward_pass_gives_the_same_bits():
    x = start()
    state, _, count = orbited(x, 4)
    first, second = (torch.autograd.grad(state.sum(), x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and count == 4
    same(first, torch.autograd.grad(orbit_in_torch(x, 4)[0].sum(), x)[0])


def test_a_result_may_be_changed_between_the_passes():
    x = start()
    found = [torch.autograd.grad(f(x, 4)[0].mul_(2).sum(), x) for f in (orbited, orbit_in_torch)]
    same(*found)


def test_many_histories_are_resumed_in_any_order_and_on_any_thread():
    inputs = [start(7 + k) for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(lambda x: orbited(x, 4)[0], inputs))
        list(pool.map(lambda state: state.sum().backward(), states[::2] + states[1::2]))
    for x in inputs:
        same(x.grad, torch.autograd.grad(orbit_in_torch(x, 4)[0].sum(), x)[0])


def test_a_history_dies_with_its_graph_or_its_backward_pass():
    x = start()
    before = held_bytes()
    dropped, used = orbited(x, 50), orbited(x, 50)
    assert held_bytes() > before + 2 * 50 * x.nbytes
    used[0].sum().backward()
    del dropped
    assert held_bytes() == before


def test_histories_beyond_the_budget_are_not_kept(monkeypatch):
    x = start()
    frugal, sweeps = function(orbit, memory=8192), count_sweeps(monkeypatch)
    states = [frugal(x, 4)[0] for _ in range(40)]
    found = torch.autograd.grad(sum(states).sum(), x)[0]
    assert 0 < sweeps.count("resumed") < 40 == len(sweeps) - 40
    same(found, 40 * torch.autograd.grad(orbit_in_torch(x, 4)[0].sum(), x)[0])


def test_gradients_beyond_the_budget_are_not_kept(monkeypatch):
    x = start(10_000)
    frugal, sweeps = function(roughness, memory=3 * x.nbytes), count_sweeps(monkeypatch)
    found = torch.autograd.grad(sum(frugal(x, 2.0, 1) for _ in range(5)), x)[0]
    assert len(sweeps) == 5 + 2
    same(found, 5 * torch.autograd.grad(rough(x, 2.0, 1), x)[0])


@pytest.mark.exhaustive
def test_checkpoints_are_kept_too():
    x = (start() / 1000).detach().requires_grad_()
    same(slopes(function(orbit, memory=16384), x, 300), slopes(orbit_in_torch, x, 300))


@pytest.mark.exhaustive
def test_second_derivatives_and_transformations_of_a_kept_pass():
    x = start()
    same(
        *(
            torch.autograd.grad(slopes(f, x, create_graph=True).sum(), x)
            for f in (orbited, orbit_in_torch)
        )
    )
    for transform in (torch.func.jacrev, lambda f: torch.func.grad(lambda x: f(x).sum())):
        same(*(transform(lambda x, f=f: f(x, 4)[0])(x.detach()) for f in (orbited, orbit_in_torch)))


def test_a_compiled_graph_keeps_the_history_too(monkeypatch):
    def model(x):
        return orbited(x, 4)[0].sum() + rough(x, 2.0, 1)

    torch.compiler.reset()
    x, sweeps = start(), count_sweeps(monkeypatch)
    found = torch.autograd.grad(torch.compile(model, fullgraph=True, backend="aot_eager")(x), x)
    assert sweeps == ["forward", "forward", "resumed"]
    same(found, torch.autograd.grad(model(x), x))


def test_no_later_pass_calls_back_again():
    (noisy, drawn), x = with_callbacks(), start()
    total = function(noisy)(x).sum()
    gain = math.prod(drawn)
    (first,) = torch.autograd.grad(total, x, create_graph=True)
    same(first, 4 * gain * x**3)
    same(torch.autograd.grad(total, x, retain_graph=True)[0], first)
    same(torch.autograd.grad(first.sum(), x)[0], 12 * gain * x**2)
    assert len(drawn) == 3
