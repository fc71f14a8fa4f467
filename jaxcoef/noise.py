"""Noise laws, all centred. `scale` is a number, or a function of the point."""

from ._sampling.noise import Gaussian, Laplace, LogNormal, Noise, Pareto, Sampler, StudentT, Uniform

__all__ = ["Gaussian", "Laplace", "LogNormal", "Noise", "Pareto", "Sampler", "StudentT", "Uniform"]
