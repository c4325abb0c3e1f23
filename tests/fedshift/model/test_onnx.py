"""An exported model gives the answers that predict gives."""

import json

import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.images.decode import decode
from fedshift.model.predict import Predictor
from tests.support.helpers import ROOT


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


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
    expected = Predictor(folder).probabilities(paths)
    np.testing.assert_allclose(session.run(None, {"images": images})[0], expected, atol=1e-3)
    np.testing.assert_allclose(session.run(None, {"images": images[:1]})[0], expected[:1], atol=1e-3)
    assert described["classes"] == list("0123")
    assert bytes(ROOT) not in (tmp_path / "m.onnx").read_bytes()
