"""What only the images can show of a run: its confusion matrix, and t-SNE of its features after each task."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from sklearn.manifold import TSNE
from sklearn.metrics import confusion_matrix
from torch import Tensor, nn

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.errors import UserError
from fedshift.common.method import Images, Method, Trunk
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_groups, load_tensors
from fedshift.datasets.partition.clients import Rows
from fedshift.model.predict import Predictor
from fedshift.report.groups import Record

_POINTS = 600
_MOST_CLASSES = 20  # that colours can tell apart
_DRAWN_CLASSES = 10  # if there are more


@dataclass
class Embedding:
    title: str
    points: np.ndarray
    labels: np.ndarray  # the classes' names
    domains: np.ndarray


@dataclass
class Inspection:
    classes: tuple[str, ...]
    confusion: np.ndarray  # true class by predicted class, for the final model
    embeddings: list[Embedding]  # after each task
    by_domain: list[Embedding]  # of the final model, if that was asked for and it scores several domains


def inspect(record: Record, device: str = "auto", trust_code: bool = False, by_domain: bool = False) -> Inspection:
    """Raises a UserError with the reason if the run's own images are not at hand."""
    folder = RunFolder(record.run.folder)
    if record.config.get("engine") == "deployment":
        raise UserError("its images are at the sites")
    if not trust_code and any(":" in record.config[key] for key in ("method", "backbone")):
        raise UserError("it names outside code, which a report runs only with --trust-code")
    if not (folder.model.exists() and folder.checkpoint.exists()):
        raise UserError("its folder holds no model")
    predictor = Predictor(folder.path, device, any_site=True)
    on_device = predictor.settings.model_copy(update={"device": device})
    site = SimulatedRuntime(replace(predictor.config, settings=on_device), folder.path)
    site.backbone = predictor.backbone
    if site.roster.fingerprint != load_groups(folder.checkpoint)[1]["progress"]["images"]:
        raise UserError("its images have changed since it ran")
    settings, classes = site.config.settings, site.corpus.classes
    if settings.epsilon or settings.secure_aggregation:
        raise UserError("it ran under privacy settings")
    if predictor.local:
        raise UserError("each of its sites has a model of its own")
    models = {
        task: (domain, folder.task_model(task)) for task, domain in record.scenario.task_domains(settings).items()
    }
    models = models or {0: ("the last round", folder.model)}

    embeddings = []
    model = predictor.model
    for task, (domain, path) in models.items():
        if not (rows := _scored(site, task, record)):
            raise UserError("its target has no labels")
        model.load_state_dict(load_tensors(path)[0])
        embeddings += _embedded(f"after {domain}", rows, site, predictor)
    alone = [{name: part} for name, part in rows.items() if by_domain and len(rows) > 1]
    each_domain = [embedding for one in alone for embedding in _embedded(f"on {min(one)}", one, site, predictor)]
    images = site.images(rows, labelled=True)
    _, predicted = predictor.calibration.decide(images.outputs(model))
    confusion = confusion_matrix(np.asarray(images.labels), predicted, labels=range(len(classes)))
    return Inspection(classes, confusion, embeddings, each_domain)


def _embedded(title: str, rows: Rows, site: SimulatedRuntime, predictor: Predictor) -> list[Embedding]:
    """Empty if there are too few images. Every run on the same data draws the same ones."""
    classes = np.array(site.corpus.classes)
    images = site.images(rows, labelled=True)
    labels = np.asarray(images.labels)
    generator = np.random.default_rng(0)
    shown = generator.permutation(len(classes))[: _DRAWN_CLASSES if len(classes) > _MOST_CLASSES else None]
    chosen = generator.permutation(np.flatnonzero(np.isin(labels, shown)))[:_POINTS]
    if len(chosen) <= 3:
        return []
    features = _features(predictor, images.subset(torch.from_numpy(chosen)))
    if not np.isfinite(features).all():
        raise UserError("its features are not finite")
    points = TSNE(perplexity=min(30, (len(chosen) - 1) / 3), init="pca", random_state=0).fit_transform(features)
    domains = np.repeat(list(rows), [len(part) for part in rows.values()])
    return [Embedding(title, points, classes[labels[chosen]], domains[chosen])]


def _scored(site: SimulatedRuntime, task: int, record: Record) -> Rows:
    parts: dict[str, list[np.ndarray]] = {}
    for holdings in site.population.values():
        for domain, rows in holdings.scored[task].items():
            if not record.results.steps or domain in record.results.steps[task].per_domain:
                parts.setdefault(domain, []).append(rows)
    in_order = sorted(parts, key=site.corpus.order.index)
    return {domain: np.sort(np.concatenate(parts[domain])) for domain in in_order}


def _features(predictor: Predictor, images: Images) -> np.ndarray:
    """A method says which they are by defining `features_of`."""
    model = predictor.model
    if predictor.method.features_of is Method.features_of:
        return _before_the_classifier(model, images, len(predictor.classes))
    return images.outputs(model, partial(predictor.method().features_of, model)).float().cpu().numpy()


def _before_the_classifier(model: nn.Module, images: Images, classes: int) -> np.ndarray:
    """The input of the last linear classifier that the model calls; failing that, its trunk's output or its logits."""
    seen: list[Tensor] = []
    hooks = [
        m.register_forward_hook(lambda m, inputs, output: seen.append(output))
        for m in model.modules()
        if isinstance(m, Trunk)
    ]
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == classes]
    hooks += [head.register_forward_pre_hook(lambda m, inputs: seen.append(inputs[0])) for head in heads]

    def last(x: Tensor) -> Tensor:
        seen.clear()
        logits = model(x)
        return next((tensor for tensor in reversed(seen) if tensor.ndim == 2 and len(tensor) == len(x)), logits)

    try:
        return images.outputs(model, last).float().cpu().numpy()
    finally:
        for hook in hooks:
            hook.remove()
