"""Rough kernels in linear time. Sweeps are timed for each replicate, with its error estimate."""

import functools
import itertools

import finufft
import jax
import numpy as np
from scipy import fft
from scipy.special import erfc

import jaxcoef as jc
from jaxcoef._quadrature.choice import limit_rules
from jaxcoef._sampling.problem import staged

from . import large, peers
from .report import Row
from .sweeps import KEY, per_replicate
from .tools import LAMS, checked, laplace, only_draws, tilted, timed

SIZE, TOL, PERIOD = 2**20, 1e-3, 2.5


def fourier(work, x, y, nodes, modes, stop):
    """The peer, on one core: FINUFFT's moments, and conjugate gradients by FFT for each `lam`.

    Functions are values on a periodic grid. Each run starts from the solution at the `lam` above.
    """
    dim, angles = work.dim, [np.ascontiguousarray(2 * np.pi / PERIOD * a) for a in x.T]
    shape, options = (fft.next_fast_len(4 * modes + 1, True),) * dim, {"eps": 1e-6, "nthreads": 1}
    spectrum, held = _spectrum(work, modes, shape), np.ix_(*[np.arange(-modes, modes + 1)] * dim)

    def on_grid(values, reach):
        transform = getattr(finufft, f"nufft{dim}d1")
        moments = np.zeros(shape, complex)
        places = np.ix_(*[np.arange(-reach, reach + 1)] * dim)
        sides = (2 * reach + 1,) * dim
        moments[places] = transform(*angles, values + 0j, sides, isign=-1, **options) / len(x)
        return fft.ifftn(moments, norm="forward").real

    def smooth(values):
        return fft.irfftn(fft.rfftn(values) * spectrum, shape)

    density, right = on_grid(np.ones(len(x)), 2 * modes), smooth(on_grid(y, modes))
    z, normal, fits = np.zeros(shape), np.zeros(shape), []
    for lam in LAMS[::-1]:
        direction = residual = right - normal - lam * z
        square = np.mean(density * residual**2)
        while square > stop**2 * lam:
            image = smooth(density * smooth(density * direction))
            step = square / np.mean(density * direction * (image + lam * direction))
            z, normal = z + step * direction, normal + step * image
            residual = residual - step * (image + lam * direction)
            square, last = np.mean(density * residual**2), square
            direction = residual + square / last * direction
        fits.append(fft.fftn(smooth(density * z), norm="forward")[held])
    at = [np.ascontiguousarray(2 * np.pi / PERIOD * a) for a in nodes.T]
    return getattr(finufft, f"nufft{dim}d2")(*at, np.array(fits[::-1]), isign=1, **options).real


@functools.cache
def _spectrum(work, modes, shape):
    """Of the kernel made periodic beyond the unit box. It is set-up, and so not timed."""
    count = {1: 2**16, 2: 2048, 3: 256}[work.dim]
    lag = fft.fftfreq(count) * PERIOD
    taper = erfc(8 * (np.abs(lag) - 1) / (PERIOD / 2 - 1) - 4) / 2
    lags = np.stack(np.meshgrid(*[lag] * work.dim, indexing="ij"), -1).reshape(-1, work.dim)
    values = work.numpy(lags, lags[:1]).reshape((count,) * work.dim)
    values *= functools.reduce(np.multiply.outer, [taper] * work.dim)
    held = np.ix_(*[np.arange(-modes, modes + 1)] * (work.dim - 1), np.arange(modes + 1))
    spectrum = np.zeros((*shape[:-1], shape[-1] // 2 + 1))
    spectrum[held] = fft.rfftn(values, norm="forward").real[held]
    return spectrum


def best_peer(work, expected, draws):
    """At the fewest modes and loosest stop that meet the tolerance, with perfect use of cores."""
    problem = work.problem()
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, 0), problem, SIZE))
    rule = limit_rules(staged(problem, x.dtype), x.dtype, True)[-1]
    weights = rule.weights.ravel() / len(rule.weights)

    def errors(modes, stop):
        fitted = fourier(work, x, y, rule.points, modes, stop)
        return np.sqrt(np.square(fitted - rule.target.T) @ weights)

    def meets(modes, stop):
        return np.abs(errors(modes, stop) / expected - 1).max() <= TOL

    ladder = (round(12 * 1.25**step) for step in itertools.count())
    modes = next(modes for modes in ladder if meets(modes, 1e-4))
    stop = next(stop for stop in (3e-3, 1e-3, 3e-4, 1e-4) if meets(modes, stop))
    seconds = timed(lambda: errors(modes, stop), 1e-9, warm=False)[0]
    return f"FINUFFT and CG, {modes} modes", seconds / 2 + draws


def grids():
    draws = timed(lambda: only_draws(KEY, SIZE))[0]
    drawing, times = ("drawing alone", draws), {}
    for work, replicates, target in (
        (laplace(1), 64, 2.5),
        (laplace(2), 32, 8),
        (laplace(3), 8, 50),
        (tilted(2), 16, 25),
    ):
        each, set_up, study = per_replicate(work.problem(), [SIZE], replicates)
        # A grid at a tenth of the tolerance stands in for an exact solve, which would take days.
        expected = jc.sweep(KEY, work.problem(), [SIZE], LAMS, 1, tol=TOL / 10).errors[0, 0]
        note = f"{set_up}; {checked(study.errors[0, 0] / expected, np.ones(len(LAMS)), TOL)}"
        name, times[work.name] = f"sweep, {work.name}, T = 2^20", each
        yield Row(name, each, drawing, target, overhead=True, note=note)
        if work.name.startswith("Laplace"):
            yield Row(name, each, best_peer(work, expected, draws), 5)

    each, set_up, _ = per_replicate(laplace(2).problem(), [SIZE], 8, np.geomspace(1e-9, 1e-1, 32))
    usual = "λ from 1e-6", times[laplace(2).name]
    yield Row("sweep, Laplace, d = 2, λ from 1e-9", each, usual, 4, overhead=True, note=set_up)
    for power in 7, 8:
        seconds, peak = large.alone(large.rough_sweep, 10**power)
        yield Row(
            f"sweep, Laplace, d = 2, one replicate of T = 10^{power}, cold", seconds, note=peak
        )

    x, y = laplace(1).data(10**6)
    expected = peers.laplace_on_a_line(x[:, 0], y, 1e-6, 0.3)
    for lams, name in (np.array([1e-6]), "λ = 1e-6"), (LAMS, "32 λ"):
        seconds, model = timed(functools.partial(jc.fit, laplace(1).plain, x, y, lams))
        note = checked(model[0](x), expected)
        yield Row(f"fit, Laplace, d = 1, T = 10⁶, {name}", seconds, limit=2, note=note)
    gaussian = jc.kernels.Gaussian(0.1)
    seconds, model = timed(lambda: jc.fit(gaussian, x, y, LAMS))
    exact = np.exp(-0.5 * ((x[:32] - x.T) / 0.1) ** 2) @ (y - np.asarray(model[0](x)))
    note = checked(model.coef[0, :32], exact / (LAMS[0] * len(x) ** 2))
    yield Row("fit, Gaussian, d = 1, T = 10⁶, 32 λ", seconds, limit=2, note=note)
