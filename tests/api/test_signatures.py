"""`Model.signatures` and `compile(signature=...)`."""

import pickle

import numpy as np
import pytest

import nnjit
from support import Constant, Input, Output, Subgraph, operator, random, write_model
from support.writer import make_table

WEIGHTS = random((512, 256))
X, ROWS = random((1, 256)), random((8, 256))


@pytest.fixture(scope="module")
def data():
    """`one` and `many` multiply by the same weights. `one` renames its tensors, and also returns its input twice."""

    def build_product(value, weights):
        x = Input(value, name="tensor_x")
        return Subgraph([x], [operator("FULLY_CONNECTED", [x, weights, None], Output("float32", name="tensor_y"))])

    def rename(model):
        signature = model.signatureDefs[0]
        (x,), (y,) = signature.inputs, signature.outputs
        x.name, y.name = "x", "y"
        signature.outputs += [make_table(type(x), name=name, tensor_index=x.tensorIndex) for name in ("x2", "x3")]

    one, many = (build_product(value, Constant(WEIGHTS)) for value in (X, ROWS))
    return write_model(one.inputs, one.outputs, signatures={"one": None, "many": many}, edit=rename)


@pytest.mark.parametrize("source", ["parsed", "from the cache"])
def test_signature_has_its_own_names_and_accepts_the_tensors_names(data, source, tmp_path, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    if source == "from the cache":
        nnjit.load(data).compile(signature="one")
        monkeypatch.delattr("nnjit.tflite.read_program")
    model = nnjit.load(data)
    assert model.signatures == ("one", "many")
    assert [info.name for info in (*model.inputs, *model.outputs)] == ["tensor_x", "tensor_y"]
    compiled = model.compile(signature="one")
    assert [info.name for info in (*compiled.inputs, *compiled.outputs)] == ["x", "y", "x2", "x3"]
    for y, x2, x3 in (compiled.run(x=X), compiled.run(tensor_x=X)):
        np.testing.assert_allclose(y, X @ WEIGHTS.T, atol=1e-3)
        np.testing.assert_array_equal([x2, x3], [X, X])


def test_shapes_use_the_signatures_names(data, backend):
    compiled = nnjit.load(data).compile(backend=backend, signature="one", shapes={"x": (None, 256)})
    np.testing.assert_allclose(compiled.run(ROWS)[0], ROWS @ WEIGHTS.T, atol=1e-3)


def test_signature_survives_pickling(data):
    model = nnjit.load(data)
    for compiled in (
        pickle.loads(pickle.dumps(model.compile(signature="many", precision="relaxed"))),
        pickle.loads(pickle.dumps(model.select_signature("many"))).compile(precision="relaxed"),
        pickle.loads(pickle.dumps(model)).compile(signature="many", precision="relaxed"),
    ):
        assert (compiled.inputs[0].shape, compiled.precision) == (ROWS.shape, "relaxed")
        np.testing.assert_allclose(compiled.run(ROWS)[0], ROWS @ WEIGHTS.T, atol=0.5)


def test_signatures_pickled_together_store_the_file_once(data):
    model = nnjit.load(data)
    pickled = pickle.dumps([model.select_signature(key) for key in model.signatures])
    assert len(pickled) < 1.1 * len(data)
    one, many = pickle.loads(pickled)
    assert one.weight_stores is many.weight_stores


def test_unknown_signature_is_named(data):
    with pytest.raises(nnjit.InputError, match=r"no signature 'all'; its signatures are \['one', 'many'\]"):
        nnjit.load(data).compile(signature="all")
    x = Input(X)
    assert nnjit.load(write_model([x], [operator("NEG", [x], Output("float32"))])).signatures == ()
