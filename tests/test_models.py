"""A model as a JAX value: indexed, changed, exported, saved and loaded."""

import dataclasses
import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import DATA, SMOOTH, assert_close, data, gaussian, smooth, svd_coef

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef.solvers import LowRank

X, Y = data(40)
NEW = np.linspace(-0.1, 1.1, 7)[:, None]
LAMS = np.array([1e-6, 1e-3, 0.1])


@pytest.fixture(scope="module")
def expanded():
    return jc.fit(k.Gaussian(0.2), X, Y, LAMS, solver=LowRank())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def test_indexing_follows_lam():
    lams, y = np.geomspace(1e-6, 1, 6).reshape(2, 3), np.c_[Y, X]
    model, expected = jc.fit(SMOOTH, X, y, lams), smooth(NEW, X) @ svd_coef(smooth(X, X), y, lams)
    for index in 1, (0, -1), slice(1, None), lams > 1e-3:
        assert_close(model[index](NEW), expected[index], 1e-7)
    assert_close(model[..., 1](NEW), expected[:, 1], 1e-7)
    assert [part.ok.shape for part in model] == [(3,), (3,)]
    for missing in 2, (0, 0, 0):
        with pytest.raises(IndexError, match=r"shape \(2, 3\)"):
            model[missing]
    traced = jax.jit(lambda i: model[1, i](NEW))
    assert_close(traced(2), expected[1, 2], 1e-7)
    assert np.isnan(traced(3)).all()


def test_indexing_a_stack(path):
    widths = np.array([0.1, 0.3])
    stack = jax.vmap(lambda width: jc.fit(k.Gaussian(width), X, Y, LAMS))(widths)
    expected = np.array(
        [svd_coef(gaussian(X, X, w), Y, LAMS) @ gaussian(X, NEW, w) for w in widths]
    )
    stack.save(path)
    for index, same in (1, 1), ((0, 2), (0, 2)), ((..., 1), (slice(None), 1)):
        assert_close(jc.load(path)[index](NEW), expected[same], 1e-7)
    assert stack[1].centres.shape == X.shape
    pairs = np.array([0, 1, 1]), [1, 0, 1]
    assert_close(stack[pairs](NEW), expected[pairs], 1e-7)


def test_a_changed_model_predicts_from_its_fields(expanded):
    x, y = data(10_000)
    cubic = jc.fit(k.Polynomial(3), x, y, 1e-3)
    assert np.abs(cubic(NEW)).max() > 0.1
    np.testing.assert_array_equal(dataclasses.replace(cubic, coef=0 * cubic.coef)(NEW), 0)
    changed = dataclasses.replace(cubic, kernel=k.Gaussian(0.2))
    assert_close(changed(NEW), gaussian(NEW, x, 0.2) @ cubic.coef, 1e-12)

    coef = np.random.default_rng(0).standard_normal((3, 40))
    model = eqx.tree_at(lambda m: m.coef, expanded, coef)
    for width, centres in (0.2, X), (0.21, X), (0.02, X), (0.2, 2 * X):
        changed = eqx.tree_at(
            lambda m: (m.kernel.width, m.centres), model, (np.array(width), centres)
        )
        assert_close(changed(NEW), coef @ gaussian(centres, NEW, width), 1e-11)
    gradient = eqx.filter_grad(lambda m: m(NEW[3]).sum())(model)
    assert_close(gradient.coef, np.tile(gaussian(NEW[3], X, 0.2), (3, 1)), 1e-11)
    slope = (coef * gaussian(NEW[3], X, 0.2) * (X.T - 0.5) ** 2).sum() / 0.2**3
    assert gradient.kernel.width == pytest.approx(slope, 1e-8)


@pytest.mark.parametrize("name", ["function", "expansion", "features"])
def test_export_with_any_number_of_points(name, expanded):
    pytest.importorskip("flatbuffers")
    model, kernel = {
        "function": lambda: (
            jc.fit(lambda x, u: jnp.sin(x[0] + 2 * u[0]), X, Y, LAMS),
            lambda x, u: np.sin(x + 2 * u.T),
        ),
        "expansion": lambda: (expanded, lambda x, u: gaussian(x, u, 0.2)),
        "features": lambda: (
            jc.fit(k.Polynomial(2), X, Y, LAMS, solver=LowRank()),
            lambda x, u: (x * u.T + 1) ** 2,
        ),
    }[name]()
    points = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1"), float)
    exported = jax.export.deserialize(jax.export.export(jax.jit(model))(points).serialize())
    # The last takes several tiles.
    for count in 1, 200_003:
        x = np.linspace(0.5, 1.2, count)[:, None]
        assert_close(exported.call(x), model.coef @ kernel(x, X).T, 1e-9)


BUILT_IN = [
    k.Matern([0.3], 2.5) * k.Periodic(1.0, 0.7) - k.Shifted(k.Holder(0.5), 0.1) + 2,
    k.Tanh(2.0) + k.Polynomial(3) + k.Spectral(terms=4) + k.Multiquadric() * k.Laplace(0.2),
]


@pytest.mark.parametrize("kernel", BUILT_IN, ids=["radial", "others"])
def test_a_built_in_kernel_is_saved_with_its_model(kernel, path):
    model = jc.fit(kernel, X, Y, LAMS)
    model.save(path)
    assert [entry.name for entry in path.parent.iterdir()] == ["model.npz"]
    assert eqx.tree_equal(jc.load(path), model)
    assert eqx.tree_equal(jc.load(path, kernel).coef, model.coef)
    with pytest.raises(ValueError, match="not the one"):
        jc.load(path, 1.001 * kernel)


def test_a_float64_model_loads_whole_with_float64_off(expanded, path):
    expanded.save(path)
    with jax.enable_x64(False):
        loaded = jc.load(path)
        values = loaded[1](NEW)
    assert loaded.shortcut is not None
    assert_close(values, gaussian(NEW, X, 0.2) @ svd_coef(gaussian(X, X, 0.2), Y, 1e-3), 1e-10)


class Mine(k.Gaussian):
    def __call__(self, x, u):
        return super().__call__(x, 2 * u)


@pytest.mark.parametrize(
    "family",
    [
        lambda w: lambda x, u: jnp.exp(-jnp.abs(x - u).sum() / w),
        # No pair of distinct centres tells these apart.
        lambda w: lambda x, u: jnp.exp(-jnp.abs(x - u).sum() / (1e-6 * w)),
        # No point that is probed tells these apart.
        lambda w: lambda x, u: x[0] * u[0] + jnp.where(x[0] > 100, w, 0),
        lambda w: k.Gaussian(0.2) + k.VariableWidth(lambda u: w + u),
        Mine,
    ],
    ids=["closure", "nugget", "far away", "in a sum", "subclass"],
)
def test_a_kernel_with_a_function_is_passed_again_and_checked(family, path):
    model = jc.fit(family(0.3), X, Y, 1e-3)
    model.save(path)
    np.testing.assert_array_equal(jc.load(path, family(0.3))(NEW), model(NEW))
    for wrong, message in (None, "pass it as"), (family(0.3001), "differ"), (SMOOTH, "differ"):
        with pytest.raises(ValueError, match=message):
            jc.load(path, wrong)


def test_the_same_kernel_written_another_way_is_accepted(path):
    model = jc.fit(lambda x, u: jnp.exp(-12.5 * jnp.sum((x - u) ** 2)), X, Y, 1e-3)
    model.save(path)
    assert_close(jc.load(path, k.Gaussian(0.2))(NEW), model(NEW), 1e-12)


def test_a_failed_save_leaves_the_old_file(expanded, path, monkeypatch):
    def full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    expanded.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space"):
        expanded[0].save(path)
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [before]


def test_a_damaged_foreign_or_newer_file_is_refused(expanded, path):
    expanded.save(path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    header = json.loads(str(arrays["header"]))
    header["kernel"]["class"] = "Popen"
    for change, message in [
        ({"model_format_version": 2}, "newer jaxcoef"),
        ({"header": json.dumps(header)}, "not a whole jaxcoef"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(ValueError, match=message):
            jc.load(path)
    path.write_bytes(whole[:-100])
    with pytest.raises(ValueError, match="not a whole jaxcoef"):
        jc.load(path)
    with pytest.raises(ValueError, match="is not one"):
        jc.load(DATA / "study-v1.npz", SMOOTH)


def test_model_format_1_opens():
    matrix = smooth(X, X)
    expected = svd_coef(matrix, Y, LAMS) @ smooth(X, NEW)
    assert_close(jc.load(DATA / "model-v1.npz")(NEW), expected, 1e-7)


@pytest.mark.parametrize("name", ["krylov", "features", "smooth", "rough"])
def test_pickles_of_release_0_2_predict_the_same(name, path):
    model, x_new, expected = pickle.loads((DATA / "models-0.2.0.pickle").read_bytes())[name]
    model.save(path)
    for copy in model, pickle.loads(pickle.dumps(model)), jc.load(path), model[:]:
        assert_close(copy(x_new), expected, 1e-9)
    assert_close(model[1](x_new), expected[1], 1e-9)
    assert_close(dataclasses.replace(model, coef=0 * model.coef)(x_new), 0 * expected, 0)
