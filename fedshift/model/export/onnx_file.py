"""A finished run's model as one ONNX file, checked against onnxruntime before it is written."""

import json
import logging
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from fedshift.common.errors import RunError, UserError
from fedshift.common.storage.files import Output
from fedshift.common.storage.formats import ONNX_METADATA
from fedshift.common.training.pixels import stored_side
from fedshift.datasets.images.decode import as_square
from fedshift.model.export.whole_model import WholeModel
from fedshift.model.predict import Predictor

_TOLERANCE = 1e-3
_RAW_SHAPES = ((471, 562), (701, 280), (9, 13))


def _is_our_export(path: Path) -> bool:
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception:  # It may be any file.
        return False
    return any(entry.key == "fedshift" for entry in model.metadata_props)


def export_onnx(run: Path, path: Path, device: str = "cpu", site: str | None = None) -> float:
    """Return the largest difference between onnxruntime's probabilities and fedshift's, on random images.

    Both inputs are tried: a batch of squares, and single images of other shapes.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its telemetry starts when it is imported.
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UserError(f"Exporting needs {error.name}. Install it with: pip install 'fedshift[onnx]'") from error
    from fedshift.model.export.onnx_preprocessing import SQUARES, put_in_front

    output = Output(path, "--onnx", _is_our_export)
    predictor = Predictor(run, device, site)
    whole = nn.Sequential(WholeModel(predictor), nn.Softmax(1)).eval()
    size = predictor.settings.image_size
    side = stored_side(size, predictor.settings.augment)
    raw = [np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8) for shape in _RAW_SHAPES]
    fitted = np.stack([as_square(Image.fromarray(each), side, predictor.settings) for each in raw])
    pixels = torch.randint(256, (5, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images = (pixels / 255).permute(0, 3, 1, 2).contiguous()
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                (images[:2],),
                input_names=[SQUARES],
                output_names=["probabilities"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        described = ONNX_METADATA.stamped({"classes": predictor.classes, "crop": size})
        described["resize"] = side
        described |= predictor.settings.model_dump(include={"fit", "pixel_rule"})
        if (calibration := predictor.calibration).threshold is not None:
            described |= {"positive_class": predictor.classes[calibration.positive], "threshold": calibration.threshold}
        program.model.metadata_props["fedshift"] = json.dumps(described)
        for node in program.model.graph.all_nodes():  # Their stack traces name this machine's paths.
            node.metadata_props.clear()
        model = program.model_proto
        put_in_front(model, predictor.settings.fit, side, size)
        content = model.SerializeToString()
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        feeds = [{"images": images.numpy()}, *({"image": each} for each in raw)]
        found = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    except Exception as error:  # A method's network may do anything.
        raise RunError(f"This model cannot be exported: {str(error)[:1500]}") from error
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # Its TF32 would differ by more than we allow.
        logits = torch.cat([predictor.classifier(predictor.prepare(each)) for each in (pixels.numpy(), fitted)])
    expected, _ = predictor.calibration.decide(logits)
    difference = float(np.abs(found - expected).max())
    if np.isnan(difference) or difference > _TOLERANCE:
        raise RunError(f"onnxruntime's probabilities differ from fedshift's by {difference:.2g}; nothing was written.")
    output.write(content)
    return difference
