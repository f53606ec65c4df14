"""Sensitivities of a European call by Monte Carlo, against Black and Scholes's closed form.

One gradient gives all of them. The draws are a function of the path and the step, so the backward
pass sees the same paths without storing any.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import unspool
from unspool import parallel, random


class Market(NamedTuple):
    spot: float
    volatility: float
    rate: float
    maturity: float


def price(market, strike, paths, steps, seed):
    dt = market.maturity / steps
    drift = (market.rate - 0.5 * market.volatility**2) * dt
    total = 0.0
    for path in parallel(paths):
        stock = market.spot
        for step in range(steps):
            shock = random.normal(seed, path * steps + step)
            stock *= math.exp(drift + market.volatility * math.sqrt(dt) * shock)
        total += max(stock - strike, 0.0)
    return math.exp(-market.rate * market.maturity) * total / paths


def closed_form(market, strike):
    """The price, and its derivative with respect to each field of the market."""
    spot, volatility, rate, maturity = market
    spread = volatility * math.sqrt(maturity)
    d1 = (np.log(spot / strike) + rate * maturity) / spread + spread / 2
    paid = strike * math.exp(-rate * maturity) * norm.cdf(d1 - spread)
    vega = spot * norm.pdf(d1) * math.sqrt(maturity)
    ageing = vega * volatility / (2 * maturity) + rate * paid
    return spot * norm.cdf(d1) - paid, norm.cdf(d1), vega, maturity * paid, ageing


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=200_000)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--picture", type=Path, default=Path("out/options.png"))
    options = parser.parse_args(arguments)

    names = ["price", *(f"d/d {field}" for field in Market._fields)]
    market = Market(spot=100.0, volatility=0.25, rate=0.03, maturity=1.5)
    sensitivities = unspool.value_and_grad(price)
    spots, rows = np.linspace(60, 150, 10), []
    print(f"{'spot':>6}", *(f"{name:>15}" for name in names))
    for seed, spot in enumerate(spots):
        today = market._replace(spot=float(spot))
        value, gradient = sensitivities(today, 100.0, options.paths, options.steps, seed)
        rows.append([value, *gradient])
        print(f"{spot:6.0f}", *(f"{number:15.4f}" for number in rows[-1]), flush=True)

    exact = np.array(closed_form(market._replace(spot=spots), 100.0))
    error = np.max(np.abs(np.transpose(rows) - exact) / exact.max(axis=1, keepdims=True))
    print(f"The largest error is {error:.2%} of its curve's height.")

    figure, axes = plt.subplots(1, 5, figsize=(14, 3), layout="constrained")
    fine = np.linspace(55, 155, 200)
    curves = closed_form(market._replace(spot=fine), 100.0)
    for axis, name, curve, estimates in zip(axes, names, curves, np.transpose(rows), strict=True):
        axis.plot(fine, curve, label="closed form")
        axis.plot(spots, estimates, "o", label="Monte Carlo")
        axis.set(title=name, xlabel="spot")
    axes[0].legend()
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.picture, dpi=110)
    print(f"Saved {options.picture}")
    return error


if __name__ == "__main__":
    main()
