"""`C1` and `alpha` of assumption (2.1), for each kind of drift."""

import numpy as np

from .._core.checks import Box
from .._sampling.drift import Contraction, CovariateShift, Drift, Mixture, Shift
from .._sampling.laws import CubeImage, Law, Marginal, Uniform
from .._sampling.markov import Markov
from .discrete import discretize, weights
from .holder import binned_dual_norm
from .host import Constant, Kind

_NONE = Constant(0.0, "exact"), Constant(0.0, "exact")
_UNKNOWN = Constant(np.nan, "estimate"), Constant(np.nan, "estimate")


def convergence(marginal: Marginal, box: Box, s: float) -> tuple[Constant, Constant]:
    """`C1` is infinite if the drift is slower than geometric, and NaN if it is of no known kind."""
    reach = np.linalg.norm(box[1] - box[0]) ** s
    # The dual norm is at most this multiple of the total variation.
    omega = 2 * reach / (2 + reach)
    if isinstance(marginal, Law):
        return _NONE
    if isinstance(marginal, CovariateShift):
        return Constant(np.inf, "exact"), Constant(1.0, "exact")
    if isinstance(marginal, Markov):
        return _doeblin(marginal, omega)
    assert isinstance(marginal, Mixture | Contraction | Shift)
    if not isinstance(marginal.limit, Law) or not isinstance(
        getattr(marginal, "start", marginal.limit), Law
    ):
        return _UNKNOWN
    factor, power, kind = _per_weight(marginal, omega, s)
    if factor == 0 or marginal.rate == 0:
        return _NONE
    if marginal.schedule is None:
        return Constant(factor, kind), Constant(float(marginal.rate) ** power, "exact")
    scale, rate = _envelope(marginal)
    return Constant(factor * scale**power, "estimate"), Constant(rate**power, "estimate")


def _per_weight(
    drift: Mixture | Contraction | Shift, omega: float, s: float
) -> tuple[float, float, Kind]:
    """`c`, `p` and the kind of `c`, where a weight `w` moves the law by at most `c * w**p`."""
    limit = drift.limit
    uniform = isinstance(limit, Uniform)
    if isinstance(drift, Mixture):
        if drift.dim > 1:
            return omega, 1, "upper bound"
        difference = discretize(drift, 2**14).measure(np.array([-1.0, 1.0]))
        return binned_dual_norm(*difference, s), 1, "estimate"
    if isinstance(drift, Contraction):
        strength = float(drift.strength)
        if isinstance(limit, Uniform) and np.all(
            [limit.low == 0, limit.high == 1, drift.centre == 0, limit.dim == 1]
        ):
            return strength * (1 / 2 if s == 1 else 2 / 3), 1, "upper bound"
        ((points, masses),) = discretize(limit, 2048).parts
        return (
            strength**s * masses @ np.linalg.norm(points - drift.centre, axis=1) ** s,
            s,
            "upper bound",
        )
    length = np.linalg.norm(np.broadcast_to(drift.offset, drift.dim))
    if not drift.wrap:
        return length**s, s, "upper bound"
    if uniform:
        return 0, 1, "exact"
    if drift.dim > 1 or not isinstance(limit, CubeImage):
        return np.nan, 1, "estimate"
    ((points, masses),) = discretize(limit, 2**14).parts
    density = np.histogram(points[:, 0], 64, weights=masses, density=True)[0]
    return omega * length * np.abs(density - np.roll(density, 1)).sum() / 2, 1, "estimate"


def _envelope(drift: Drift) -> tuple[float, float]:
    """`c` and `a` with `w_t <= c * a**t` at the times tried, which reach 2**40."""
    times = np.unique(np.append(np.arange(1, 4097), np.round(2 ** np.arange(12, 40.01, 1 / 64))))
    values = weights(drift, times)
    if values[-1] > 0:
        return np.inf, 1.0
    times, logs = times[values > 0], np.log(values[values > 0])
    if not len(times):
        return 0.0, 0.0
    log_rate = min(logs[-1], -1) / times[-1]
    return np.exp((logs - log_rate * times).max()), np.exp(log_rate)


def _doeblin(chain: Markov, omega: float) -> tuple[Constant, Constant]:
    """The number of steps `m` whose minorization gives the least `C1 * alpha / (1 - alpha)`."""
    distance = np.abs(chain.initial - np.asarray(chain.settled().probabilities)).sum() / 2
    options, power = [], np.asarray(chain.transition)
    for steps in 2 ** np.arange(24):
        left = max(1 - power.min(0).sum(), 1e-12)
        if left < 1:
            alpha = left ** (1 / steps)
            options.append((omega * distance * alpha / left, alpha))
        power = power @ power
    factor, alpha = min(options, key=lambda pair: pair[0] * pair[1] / (1 - pair[1]))
    return Constant(factor, "upper bound"), Constant(alpha, "upper bound")
