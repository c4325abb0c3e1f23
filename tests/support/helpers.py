"""Short runs, and halves of methods set up by hand."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from flwr.app import Array, ArrayRecord

from fedshift.common.config.layers import choose_scenario
from fedshift.common.config.request import Request, gather
from fedshift.common.config.resolve import Job, plan, resolve
from fedshift.common.errors import UserError
from fedshift.common.method import Images, Turn
from fedshift.common.models.pretrained import locate
from fedshift.common.protocol.wire import unpack_all
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method
from tests.support.programs import missing

ROOT = Path(__file__).resolve().parents[2]
SMALL = {"backbone": "resnet10", "backbone-width": 4, "image-size": 16, "augment": "none", "device": "cpu"}
SHORT = {**SMALL, "rounds": 2, "local-epochs": 1, "batch-size": 8, "threads": 1, "precision": "fp32"}
BY_SCENARIO = {
    "incremental": {"clients": 3, "clients-per-round": 3, "new-clients": 1, "token-width": 8},
    "adaptation": {"target": "tinted"},
    "cross-silo": {"token-width": 8},
}
PUBLISHED = {"class-weight": "none", "closed-form-start": False, "even-target": False, "fall-back": False}
QUICK_OPTIONS = {"cpga": {"generator-steps": 2}, "fade": {"adversarial-rounds": 2}}


def configure(**values):
    return resolve(Request([{key.replace("_", "-"): value for key, value in values.items()}]), find_method)


def short_settings(method, settings):
    scenario = choose_scenario(find_method(method), Request([settings]))
    return {"method": method, **SHORT, **BY_SCENARIO[scenario.name], **settings}


@dataclass
class Finished:
    folder: Path

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def weights(self):
        return self.model("model")

    def model(self, name):
        return load_tensors(self.folder / f"{name}.safetensors")[0]


def short_run(method, settings, out, resume=False, **grid):
    serve(InlineGrid(**grid), Job(configure(**short_settings(method, settings)), out, resume), Observer())
    return Finished(out)


def go_on(earlier, out, resume=False, grid=None, **values):
    """Continue a finished run in a new folder, or resume the one in `out`."""
    values = values if resume else {"init-from": str(earlier.folder), **values}
    serve(InlineGrid(**grid or {}), plan(gather(None, values, out, resume), find_method), Observer())
    return Finished(out)


def garbage(message, reply):
    reply.content["weights"] = ArrayRecord({"float32": Array(torch.zeros(3))})
    return reply


def raising_in_round(number, error):
    """An `intercept` that breaks a run off."""

    def intercept(message, reply):
        if message.content["config"].get("round") == number:
            raise error
        return reply

    return intercept


def same(first, second):
    """Whether `second` has every tensor of `first`, bit for bit."""
    assert first, "there is nothing to compare"
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


def assert_close(found, expected):
    """For weights from another machine, which rounds differently."""
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


class Traffic(list):
    """An `intercept` that keeps the config and both directions' tensors of each training message."""

    def __call__(self, message, reply):
        if message.metadata.message_type == "train":
            self.append((dict(message.content["config"]), unpack_all(message.content), unpack_all(reply.content)))
        return reply

    def of(self, **wanted):
        return [entry for entry in self if all(entry[0][key] == value for key, value in wanted.items())]


def tensor_images(x, labels=None):
    return Images(lambda index, augmented: x[index], len(x), labels)


def halves(method, settings=None, *, turn=None, name="plain", held=(0,), labelled=True, count=12):
    """A method's server and one client, with three classes and random images."""
    config = configure(**short_settings(method, {"domains": "plain,slanted,tinted", **(settings or {})}))
    setup, backbone, model = config.build(("a", "b", "c"))
    pixels = torch.randint(256, (count, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    data = tensor_images(backbone.prepare(pixels), torch.arange(count) % 3 if labelled else None)
    server = config.method.server(setup, model)
    server.turn = turn = turn or Turn()
    client = config.method.client(
        setup=setup,
        turn=turn,
        name=name,
        device=torch.device("cpu"),
        model=model,
        data=data,
        held=held,
        received={},
        state={},
    )
    return server, client


def jittered(weights, scale=0.05):
    """Another model of the same shape."""
    return {
        name: tensor + scale * torch.randn_like(tensor) if tensor.is_floating_point() and "var" not in name else tensor
        for name, tensor in weights.items()
    }


def hub_backbone(name):
    try:
        return locate(name)
    except UserError:
        missing(f"the weights of {name}")


def copy_checkout(destination):
    """Flower and hatchling both read .gitignore, so it goes along."""
    shutil.copytree(ROOT, destination, ignore=shutil.ignore_patterns(".*", "build", "dist", "runs", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", destination)
    return destination


def set_flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def command(*arguments):
    return [sys.executable, "-m", "fedshift", *map(str, arguments)]


def fedshift(*arguments, **more):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=400, **more)
