"""An exported model gives the answers that predict gives."""

import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.config.reading import Reading
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.images.decode import as_square, decode
from fedshift.model.export.onnx_preprocessing import preprocessing
from fedshift.model.predict import Predictor
from tests.support.helpers import ROOT


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
@pytest.mark.parametrize(("side", "size"), [(32, 32), (37, 32)])
def test_the_graph_fits_an_image_as_pillow_does_to_the_last_bit(fit, side, size, capfd):
    session = onnxruntime.InferenceSession(preprocessing(fit, side, size, 20).SerializeToString())
    assert not capfd.readouterr().err
    random = np.random.default_rng(0)
    start = (side - size) // 2
    for shape in [(1, 1), (side, side), (side, 90), (2, 300), (300, 4), (5, 64), *random.integers(3, 200, (30, 2))]:
        image = random.integers(256, size=(*shape, 3), dtype=np.uint8)
        expected = as_square(Image.fromarray(image), side, Reading(fit=fit))[start : start + size, start : start + size]
        (found,) = session.run(None, {"image": image})
        np.testing.assert_array_equal((255 * found[0]).round().transpose(1, 2, 0), expected, err_msg=str(shape))


@pytest.mark.parametrize("method", ["reffil", "fedridge", "fdac"])
def test_an_exported_model_labels_real_files_as_predict_does(run, digits, tiny_vit, tmp_path, method):
    folder = run(
        method, {"fedridge": {"backbone": "random-conv", "expansion": 16}, "fdac": tiny_vit}.get(method)
    ).folder
    done = cli("export", folder, "--onnx", tmp_path / "m.onnx")
    assert done.exit_code == 0, done.output
    session, paths = onnxruntime.InferenceSession(tmp_path / "m.onnx"), image_files(digits)[::9]
    described = json.loads(session.get_modelmeta().custom_metadata_map["fedshift"])
    images = np.stack([decode(path, described["resize"]) for path in paths]).transpose(0, 3, 1, 2).astype("f4") / 255
    predictor = Predictor(folder)
    expected = predictor.probabilities(paths)
    np.testing.assert_allclose(session.run(None, {"images": images})[0], expected, atol=1e-3)
    np.testing.assert_allclose(session.run(None, {"images": images[:1]})[0], expected[:1], atol=1e-3)
    assert session.get_inputs()[0].name == "images"
    for number, path in enumerate(paths):
        large = Image.open(path).convert("RGB").resize((50 + 9 * number, 71))
        large.save(tmp_path / "large.png")
        (found,) = session.run(None, {"image": np.asarray(large)})
        np.testing.assert_allclose(found, predictor.probabilities([tmp_path / "large.png"]), atol=1e-4)
    assert described["classes"] == list("0123")
    assert bytes(ROOT) not in (tmp_path / "m.onnx").read_bytes()
