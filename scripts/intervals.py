"""How often the 95% intervals of a `Sweep` and of `rate()` hold the truth.

One long sweep stands for the truth, and its disjoint blocks for independent small studies.
"""

import dataclasses

import jax
import numpy as np

import jaxcoef as jc
from jaxcoef import theory

SIZES = 2 ** np.arange(7, 13)
LAMS = {"schedule": theory.theorem_7_schedule(0.75), "grid": np.geomspace(1e-4, 1e-1, 13)}

if __name__ == "__main__":
    print("| noise | replicates | mean, large λ | mean, best λ | rate, schedule | rate, best λ |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, noise in {
        "Gaussian": jc.noise.Gaussian(0.3),
        "t(2.5)": jc.noise.StudentT(2.5, 0.3),
    }.items():
        problem = theory.spectral_problem(0.75, terms=16, noise=noise)
        whole = jc.sweep(jax.random.key(0), problem, SIZES, LAMS, 64_000)
        rates = {schedule: whole.rate(schedule).exponent for schedule in LAMS}
        for replicates in 8, 32, 128:
            hits = []
            for block in np.split(whole.errors[: 500 * replicates], 500):
                study = dataclasses.replace(whole, values=block)
                low, high = study.interval()
                inside = (low <= whole.mean) & (whole.mean <= high)
                hits.append(
                    [inside[:, 0].mean(), inside[range(len(SIZES)), whole.best_column].mean()]
                )
                hits[-1] += [
                    (r := study.rate(s)).low <= true <= r.high for s, true in rates.items()
                ]
            print(
                f"| {name} | {replicates} | "
                + " | ".join(f"{h:.1%}" for h in np.mean(hits, 0))
                + " |",
                flush=True,
            )
