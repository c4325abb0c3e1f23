"""The Python interface with objects in place of files."""

import warnings

import nbclient
import nbformat
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms.functional import to_tensor

import datasets as hugging_face
import fedshift
from fedshift.common.config.reading import Reading
from fedshift.common.method import Client, IncrementalMethod
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.reading.objects import manifest_of
from fedshift.strategies.closed_form.fedridge import FedRidge
from tests.support.helpers import ROOT, SMALL, Finished, same

pytestmark = pytest.mark.runs

QUICK = {"scenario": "cross-silo", "backbone_width": 4, "image_size": 16, "quiet": True}


def arrays(folder):
    paths = image_files(folder)
    return np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths]), [p.parent.name for p in paths]


def test_every_kind_of_dataset_gives_the_model_of_its_files(digits, tmp_path):
    images, labels = arrays(digits / "slanted")
    columns = {"picture": hugging_face.Image(), "digit": hugging_face.ClassLabel(names=list("3210"))}
    rows = {"picture": list(map(Image.fromarray, images)), "digit": labels}
    data = {
        "plain": torchvision.datasets.ImageFolder(digits / "plain", transform=to_tensor),
        "slanted": hugging_face.Dataset.from_dict(rows, features=hugging_face.Features(columns)),
        "tinted": arrays(digits / "tinted"),
    }
    objects = fedshift.run(method=FedRidge, data=data, out=tmp_path / "objects", **QUICK)
    files = fedshift.run(method="fedridge", data=digits, out=tmp_path / "files", engine="inline", **QUICK)
    assert same(Finished(files.folder).weights, Finished(objects.folder).weights)
    assert objects.config["method"] == "fedridge"
    with warnings.catch_warnings(action="ignore"):
        assert objects.evaluate(data) == files.evaluate(digits)


def test_a_class_that_cannot_be_imported_runs_resumes_and_predicts(digits, tmp_path):
    class Idle(IncrementalMethod):
        class client(Client):
            def train(self):
                self.model.classifier.bias.data[2] = 100
                return self.update()

    torch.set_num_threads(2)
    settings = {"method": Idle, "data": {"north": arrays(digits / "plain")}, "rounds": 1, "out": tmp_path / "run"}
    fedshift.run(**settings, **QUICK)
    run = fedshift.run(**settings, resume=True)
    assert torch.get_num_threads() == 2
    assert {row.label for row in run.predict(digits / "plain")} == {"2"}
    with pytest.raises(fedshift.UserError, match="For another engine"):
        fedshift.run(**settings, engine="ray")


def test_the_module_and_images_in_memory_agree_with_files(run, digits, tiny_vit):
    finished = fedshift.load(run("finetune", tiny_vit | {"calibration": 0.3, "rounds": 1}).folder)
    paths, (images, _) = image_files(digits / "tinted"), arrays(digits / "tinted")
    expected = finished.predict(*paths)
    for given in (images, torch.from_numpy(images).permute(0, 3, 1, 2) / 255, list(map(Image.open, paths))):
        found = finished.predict(given)
        assert [row[1:] for row in found] == [row[1:] for row in expected]
        assert str(found[3].path) == "3"

    model = finished.model()
    assert torch.equal(model.preprocess(paths[0]), model.preprocess(images[0]))
    confidence, label = model(torch.stack([model.preprocess(image) for image in images])).softmax(1).max(1)
    assert [model.classes[place] for place in label] == [row.label for row in expected]
    assert confidence.tolist() == pytest.approx([row.confidence for row in expected], abs=1e-4)


@pytest.mark.parametrize("backbone", ["random-conv", "transformer"])
def test_a_closed_form_model_has_a_true_gradient(run, digits, tiny_vit, backbone):
    settings = {"backbone": tiny_vit["backbone"] if backbone == "transformer" else backbone}
    model = fedshift.load(run("fedridge", settings).folder).model()
    x = torch.rand(1, 3, 16, 16, requires_grad=True)
    model(x)[0, 1].backward()
    step = 5e-3 * x.grad / x.grad.norm()  # A shorter one would drown in the rounding of the features.
    slope = (model(x + step) - model(x - step))[0, 1] / 1e-2
    assert x.grad.norm() > 0
    assert slope.item() == pytest.approx(x.grad.norm().item(), rel=0.05)


def test_a_comparison_and_an_adaptation_take_arrays(digits, tmp_path):
    data = {name: arrays(digits / name) for name in ("plain", "slanted")}
    found = fedshift.compare(data=data, out=tmp_path / "study", folds=2, quiet=True, backbone_width=4, image_size=16)
    assert found["federated"]["plain"]["images"] == 24
    assert found["folds_done"] == 2
    with warnings.catch_warnings(action="ignore"):
        adapted = fedshift.load(tmp_path / "study/run").adapt(arrays(digits / "tinted")[0], out=tmp_path / "a")
    assert (adapted.results["target"], adapted.results["evidence"]["images"]) == ("new site", 24)


def test_groups_and_missing_labels_reach_the_manifest():
    images = np.zeros((2, 8, 8), np.uint8)
    lines = (
        manifest_of({"a": (images, torch.tensor([1, 0]), ["x", "y"]), "b": images}, Reading()).read_text().splitlines()
    )
    assert [line.partition(",")[2] for line in lines] == ["domain,label,group", "a,1,x", "a,0,y", "b,,", "b,,"]


def columns_of(data, **settings):
    header, *rows = (line.split(",")[2:] for line in manifest_of({"a": data}, Reading(**settings)).read_text().split())
    return dict(zip(header, zip(*rows, strict=True), strict=True))


@pytest.mark.parametrize(
    ("transform", "names"),
    [
        (lambda number: 2 * number + 5, "0123"),
        ({0: 3, 1: 2, 2: 1, 3: 0}.get, "0123"),
        (lambda number: 7 + (number > 0), "7888"),
        ("wxyz".__getitem__, "wxyz"),
    ],
    ids=["aligned with another site", "reversed", "joined", "renamed"],
)
def test_a_target_transform_never_gives_an_image_another_classs_name(digits, transform, names):
    labels = columns_of(torchvision.datasets.ImageFolder(digits / "plain", target_transform=transform))["label"]
    assert "".join(labels[::6]) == names


def test_a_hugging_face_dataset_has_its_columns_chosen_as_any_table():
    rows = {"scan": [Image.new("L", (4, 4))] * 3, "dx": ["a", "b", "c"], "target": [0, 1, 1], "mrn": [7, 7, 8]}
    data = hugging_face.Dataset.from_dict(rows)
    with pytest.raises(fedshift.UserError, match="dx or target may be the label"):
        columns_of(data)
    assert columns_of(data, label_column="target") == {"target": ("0", "1", "1"), "group": ("7", "7", "8")}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"a": (np.full((2, 8, 8), -1.5), [0, 1])}}, "'a', at image 0: .* Leave out any normalisation"),
        ({"data": {"a": (np.zeros((2, 8, 8)), [0])}}, "2 images, but 1 labels"),
        ({"data": {"a": (np.zeros((2, 64)), [0, 1])}}, r"not the shape \(64,\)"),
        ({"data": {"a": (np.zeros((2, 8, 8)), np.eye(2))}}, "one name or number"),
        ({"data": {"a": "images/"}}, "not a str"),
        ({"data": np.zeros((2, 8, 8))}, "a dict of each site's images"),
        ({"method": int}, "subclass of IncrementalMethod"),
    ],
)
def test_a_wrong_object_is_explained(tmp_path, settings, message):
    with pytest.raises(fedshift.UserError, match=message):
        fedshift.run(out=tmp_path / "run", **SMALL, **settings)


@pytest.mark.system
def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    assert float(notebook.cells[-1].outputs[0]["data"]["text/plain"]) > 0.7
