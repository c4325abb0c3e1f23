"""The checks that every method must pass. Call `check_method(MyMethod)` from a test."""

import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from flwr.app import Message

from fedshift.common.config.layers import choose_scenario
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import Job, resolve
from fedshift.common.errors import RunError, UserError
from fedshift.common.method import Method, Tensors
from fedshift.common.protocol.wire import unpack_all
from fedshift.common.results.results_file import load_results
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.launch.engines.inline import InlineGrid
from fedshift.launch.launcher import keeping_the_threads
from fedshift.model.predict import Predictor
from fedshift.server_app.reporting.observer import Silent
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

__all__ = ["check_method"]

_INTERRUPTIONS = 8


def check_method(method: type[Method], settings: Mapping[str, Any] | None = None, min_accuracy: float = 50.0) -> None:
    """Raise an AssertionError, which names the check, unless the method passes all of these on the demo.

    It sends only what it declares, is repeatable, resumes exactly, predicts independently of the batch, ignores
    target labels, and learns to `min_accuracy` percent. `settings` are common or own settings, spelt as for
    `--set`. The checks run in this process on the CPU, download nothing, and take about 15 s.
    """
    with checks_of(method, settings) as checks:
        checks.sends_only_what_it_declares()
        checks.is_repeatable()
        checks.resumes_exactly()
        checks.predicts_independently_of_the_batch()
        if checks.has_a_target:
            checks.ignores_target_labels()
        checks.learns(min_accuracy)


@contextmanager
def checks_of(method: type[Method], settings: Mapping[str, Any] | None = None) -> Iterator["Checks"]:
    module = ModuleType(f"fedshift_checked_{uuid.uuid4().hex}")  # Clients find a method by reference.
    vars(module)["method"] = method
    sys.modules[module.__name__] = module
    given = {key.replace("_", "-"): value for key, value in (settings or {}).items()}
    try:
        with keeping_the_threads(), tempfile.TemporaryDirectory(prefix="fedshift-check-") as scratch:
            yield Checks(method, Path(scratch), given | {"method": f"{module.__name__}:method"})
    finally:
        del sys.modules[module.__name__]


class _Interruption(BaseException):
    pass


class _FirstRun(NamedTuple):
    folder: RunFolder
    traffic: dict[tuple[Any, ...], int]


class Checks:
    """Each can be called alone. All but `learns` use short runs on a few of the demo's images, and share the first."""

    def __init__(self, method: type[Method], scratch: Path, settings: dict[str, Any]) -> None:
        self.method, self.scratch = method, scratch
        scenario = choose_scenario(method, Request([settings]))
        self.domains = scenario.trial["domains"]
        self.demo = {**scenario.trial, "device": "cpu", "allow-per-image": True, **settings}
        self.short = resolve(Request([self.demo]), find_method).as_table()
        self.short |= {"dataset": "folder", "rounds": 2, "local-epochs": 1, **scenario.short_trial}
        self.has_a_target = "target" in self.short
        self.data = self._copy_demo("data", per_class=3)

    def sends_only_what_it_declares(self) -> None:
        """The site refuses undeclared records. A declared one that grows with the data describes single images."""
        with self._check("sends only what it declares"):
            shapes = [self._first.traffic, self._traffic("fewer", self._copy_demo("small", per_class=2))]
            for key in shapes[0].keys() & shapes[1].keys():
                sent = self.method.sends.get(key[-1])
                if sent and not sent.per_image and shapes[0][key] != shapes[1][key]:
                    raise AssertionError(f"'{key[-1]}' grows with the number of images; declare it as per_image")

    def is_repeatable(self) -> None:
        with self._check("is repeatable"):
            self._run("again", self.data, InlineGrid(nodes=(907, 31, 64)))
            self._require_same_weights("again", "a second run with the same seed")

    def resumes_exactly(self) -> None:
        """Each of the first stages is cut off once, after a client has done its work."""
        seen: set[tuple[Any, Any]] = set()

        def interrupt(message: Message, reply: Message) -> Message:
            config = message.content["config"]
            step = config.get("server-round"), config.get("stage")
            if step[0] and step not in seen and len(seen) < _INTERRUPTIONS:
                seen.add(step)
                raise _Interruption
            return reply

        with self._check("resumes exactly"):
            while True:
                with suppress(_Interruption):
                    self._run("resumed", self.data, InlineGrid(intercept=interrupt), resume=bool(seen))
                    break
            self._require_same_weights("resumed", "a resumed run (only `state` and `weights` outlast a round)")

    def predicts_independently_of_the_batch(self) -> None:
        with self._check("predicts independently of the batch"):
            folder = self._first.folder
            predictor = Predictor(folder.path, site=min(folder.sites_with_weights(), default=None))
            paths = image_files(self.data)[::5]
            together, alone = (predictor.probabilities(paths, batch_size) for batch_size in (len(paths), 1))
            if not torch.allclose(together, alone, atol=1e-4):
                raise AssertionError("an image's probabilities differ alone and in a batch")

    def ignores_target_labels(self) -> None:
        with self._check("ignores target labels"):
            for change in ("shuffled", "removed"):
                data = self._copy_demo(f"{change}-data", per_class=3)
                target = data / self.domains[-1]
                for number, path in enumerate(sorted(image_files(target), key=lambda path: path.name)):
                    path.rename(target / (str(number % 10) if change == "shuffled" else "") / path.name)
                self._run(change, data, InlineGrid())
                self._require_same_weights(change, f"a run with the target's labels {change}")

    def learns(self, min_accuracy: float) -> None:
        with self._check("learns on the demo"):
            config = resolve(Request([self.demo]), find_method)
            serve(InlineGrid(), Job(config, self.scratch / "full", False), Silent())
            results = load_results(self.scratch / "full")
            accuracy = config.scenario.final_accuracy(results) or 0.0
            if accuracy < min_accuracy or results.dropped_replies:
                raise AssertionError(
                    f"it reached {accuracy:.1f}% of the required {min_accuracy:g}%, "
                    f"with {results.dropped_replies} replies dropped"
                )

    @cached_property
    def _first(self) -> _FirstRun:
        """The run that the others are compared with."""
        return _FirstRun(RunFolder(self.scratch / "first"), self._traffic("first", self.data))

    @contextmanager
    def _check(self, name: str) -> Iterator[None]:
        try:
            yield
        except (AssertionError, UserError, RunError) as error:
            raise AssertionError(f"{self.method.name} fails the check '{name}': {error}") from None

    def _copy_demo(self, name: str, per_class: int) -> Path:
        for domain in self.domains:
            for source in (demo_folder() / domain).iterdir():
                folder = self.scratch / name / domain / source.name
                folder.mkdir(parents=True)
                for path in image_files(source)[:per_class]:
                    shutil.copy(path, folder)
        return self.scratch / name

    def _run(self, name: str, data: Path, grid: InlineGrid, resume: bool = False) -> None:
        config = resolve(Request([self.short | {"data": str(data)}]), find_method)
        serve(grid, Job(config, self.scratch / name, resume), Silent())

    def _traffic(self, name: str, data: Path) -> dict[tuple[Any, ...], int]:
        """Run, and return the number of values in each record that a client sent."""
        sizes = {}

        def note(message: Message, reply: Message) -> Message:
            step = [message.content["config"].get(key) for key in ("server-round", "stage", "client")]
            for record, tensors in (unpack_all(reply.content) if reply.has_content() else {}).items():
                sizes[*step, record] = sum(tensor.numel() for tensor in tensors.values())
            return reply

        self._run(name, data, InlineGrid(intercept=note))
        return sizes

    def _weights(self, folder: RunFolder) -> Tensors:
        weights = load_tensors(folder.model)[0]
        for site in folder.sites_with_weights():
            weights |= {f"{key} at {site}": tensor for key, tensor in load_tensors(folder.weights_of(site))[0].items()}
        return weights

    def _require_same_weights(self, name: str, what: str) -> None:
        first = self._weights(self._first.folder)
        other = self._weights(RunFolder(self.scratch / name))
        if changed := [key for key in first if not torch.equal(first[key], other[key])]:
            raise AssertionError(f"{what} ended with other weights, '{changed[0]}' among them")
