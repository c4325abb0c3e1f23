"""What the scenarios share in which every domain has labels."""

from statistics import fmean
from typing import Any

from fedshift.common.config.settings import SCRATCH_BACKBONE, Settings
from fedshift.common.errors import UserError
from fedshift.common.results.results_file import Accuracy, TaskAccuracy
from fedshift.common.scenarios.base import Scenario


class SupervisedScenario(Scenario):
    family = "incremental"
    presets = {
        "cpu": {
            "backbone": SCRATCH_BACKBONE,
            "backbone-width": 16,
            "token-width": 64,
            "image-size": 32,
            "rounds": 10,
            "local-epochs": 4,
            "batch-size": 32,
            "lr": 0.03,
            "clip-norm": 1.0,
            "weight-decay": 1e-5,
        },
        "paper": {
            "backbone": SCRATCH_BACKBONE,
            "image-size": 32,
            "rounds": 30,
            "local-epochs": 20,
            "batch-size": 64,
            "lr": 0.03,
            "weight-decay": 1e-5,
        },
    }
    # Without augmentation, the frozen blocks run once per image.
    pretrained = {
        "cpu": {"image-size": 168, "augment": "none", "trainable-blocks": 0, "backbone-lr-scale": 0.01},
        "paper": {"image-size": 224, "backbone-lr-scale": 0.01},
    }
    trial = {"domains": ("plain", "slanted"), "rounds": 3}

    def check(self, settings: Settings) -> None:
        if settings.fold > (settings.folds or 1):
            raise UserError(f"fold={settings.fold} needs folds={settings.fold} or more.")
        if settings.deployed and (settings.clients_per_domain or settings.label_skew or settings.partitioner):
            raise UserError(
                "A real site is one client. clients-per-domain, label-skew and partitioner are for simulations."
            )
        if settings.partitioner and settings.label_skew:
            raise UserError("label-skew and partitioner both say how a domain is cut. Leave one out.")
        if settings.partitioner and settings.epsilon:
            raise UserError("With `epsilon`, no image may move another, as it can in a partitioner. Use label-skew.")

    def _steps(self, settings: Settings, scores: list[Accuracy]) -> list[TaskAccuracy]:
        tasks = self.as_methods_see(settings).domains
        steps = []
        for score in scores:
            mean = fmean(score.per_domain.values()) if score.per_domain else None
            steps.append(TaskAccuracy(domain=tasks[score.task], mean_accuracy=mean, **score.as_json()))
        return steps

    def figures(self, settings: Settings, scores: list[Accuracy]) -> dict[str, Any]:
        steps = [{"domain": step.domain} | step.as_json() for step in self._steps(settings, scores)]
        return {"scored_on": "validation" if settings.validation else "test", "steps": steps}
