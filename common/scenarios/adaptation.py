"""Labelled sources help one target without labels."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedshift.common.config.groups import Target, TargetKnowledge
from fedshift.common.config.settings import DEFAULT_BACKBONE, Settings, is_pretrained
from fedshift.common.errors import UserError
from fedshift.common.machine import cores
from fedshift.common.results.results_file import Accuracy, Results
from fedshift.common.scenarios.base import Closing, Columns, Scenario


class Adaptation(Scenario):
    name = family = "adaptation"
    groups = (Target, TargetKnowledge)
    headline = ("target_accuracy",)
    presets = {
        "cpu": {
            "backbone": DEFAULT_BACKBONE,
            "backbone-width": 16,
            "image-size": 32,
            "rounds": 8,
            "local-epochs": 1,
            "steps-per-epoch": 12,
            "batch-size": 16,
            "lr": 1e-2,
            "weight-decay": 1e-4,
        },
        "paper": {
            "backbone": "vit-s16",
            "image-size": 224,
            "rounds": 70,
            "local-epochs": 1,
            "steps-per-epoch": 100,
            "batch-size": 64,
            "lr": 1e-3,
            "weight-decay": 1e-4,
        },
    }
    pretrained = {
        "cpu": {
            "image-size": 168,
            "augment": "none",
            "trainable-blocks": 2,
            "backbone-lr-scale": 0.01,
            "target-backbone-lr-scale": 0.01,
        },
        "paper": {},
    }
    on_wide_features = {
        "readout": "wide",
        "image-size": 224,
        "trainable-blocks": 0,
        "added-blocks": 1,
        "batch-size": 64,
        "backbone-lr-scale": 1.0,
        "target-backbone-lr-scale": 1.0,
    }
    trial = {"domains": ("plain", "tinted", "grainy"), "rounds": 5}
    short_trial = {"target": "grainy"}

    def defaults(self, preset: str, dataset: str, asked: Callable[[str], Any]) -> dict[str, Any]:
        values = super().defaults(preset, dataset, asked)
        values["evidence"] = True
        values.setdefault("threads", min(cores(), 4))  # The target trains alone, so it gets more than one core.
        if asked("engine") == "deployment":  # There the domains are the sites.
            values["domains"] = ()
        return values

    def settle(self, settings: Settings, chosen_in: Callable[[str], int]) -> Settings:
        """An untrained backbone has no features to start from. A closed-form head has steep gradients."""
        if not is_pretrained(settings.backbone) and chosen_in("closed-form-start") < 0:
            return settings.model_copy(update={"closed_form_start": False})
        if settings.closed_form_start and chosen_in("clip-norm") < 0:
            return settings.model_copy(update={"clip_norm": 1.0})
        return settings

    def check(self, settings: Settings) -> None:
        if (settings.target_shares or settings.target_labels) and not settings.fall_back:
            raise UserError("target-shares and target-labels decide whether to fall back, so they need fall-back=true.")

    def busy_clients(self, settings: Settings) -> int:
        return len(settings.domains) - 1

    def introduce(self, settings: Settings) -> str:
        return f"{', '.join(name for name in settings.domains if name != settings.target)} > {settings.target}"

    def figures(self, settings: Settings, scores: list[Accuracy]) -> dict[str, Any]:
        return {"target": settings.target, "target_accuracy": scores[-1].pooled_accuracy if scores else None}

    def conclude(self, results: Results, folder: Path) -> Closing:
        accuracy = "no labels" if results.target_accuracy is None else f"{results.target_accuracy:.2f}"
        table = [["method", "target", "accuracy (%)"], [results.method, str(results.target), accuracy]]
        closing = Closing("", table)
        if results.choice:
            closing.lines += results.choice.describe(folder)
        if results.evidence:
            closing.lines += results.evidence.describe()
            closing.warnings += results.evidence.warnings
        if results.target_accuracy is None:
            command = f"fedshift predict {shlex.quote(str(folder))} IMAGES --csv FILE"
            closing.lines.append(f"To label the target's images: {command}")
        return closing

    def unprotected(self, settings: Settings) -> list[str]:
        return [f"all that the target {settings.target} sends"]

    def final_accuracy(self, results: Results) -> float | None:
        return results.target_accuracy

    def accuracies(self, results: Results, domain: str) -> list[float]:
        return [results.target_accuracy] if domain == results.target and results.target_accuracy is not None else []

    def variant(self, results: Results) -> str | None:
        return results.target

    def table(self, rows: Sequence[Sequence[Results]]) -> tuple[str, list[Columns]]:
        return "Target accuracy (%) after the last round", self._by_variant(rows)
