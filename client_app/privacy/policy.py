"""What a site insists on. It stands in site.toml, and no message from the server can change it."""

from typing import Self

from pydantic import BaseModel, Field, field_validator, model_validator

from fedshift.common.config.options import MethodOptions, split_names
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.privacy.rules import SCORES


class Policy(BaseModel):
    """docs/guides/privacy.md describes the keys. The defaults insist on nothing."""

    model_config = MethodOptions.model_config

    min_shard: int = Field(0, ge=0)
    strict: bool = False
    methods: tuple[str, ...] = ()
    secure_aggregation: bool = False
    min_group: int = Field(2, ge=2)
    clear: tuple[str, ...] = ()
    max_epsilon: float | None = Field(None, gt=0)
    max_delta: float = Field(1e-5, gt=0, lt=1)
    noise_sharers: int = Field(1, ge=1)

    _split_lists = field_validator("methods", "clear", mode="before")(split_names)

    @model_validator(mode="after")
    def _shared_noise_needs_masks(self) -> Self:
        if self.noise_sharers > 1 and not self.secure_aggregation:
            raise ValueError("noise-sharers above 1 needs secure-aggregation = true")
        return self

    @property
    def withholds_scores(self) -> bool:
        """Scores carry no noise, so they would get around a budget."""
        return self.max_epsilon is not None and SCORES not in self.clear

    def check_run(self, method: str, settings: Settings, only_a_target: bool) -> None:
        if self.methods and method not in self.methods:
            raise UserError(f"its policy allows only the methods {', '.join(self.methods)}, and not {method}")
        if self.secure_aggregation and not settings.secure_aggregation:
            raise UserError("its policy requires secure aggregation. Use --set secure-aggregation=true.")
        if settings.secure_aggregation and settings.min_group < self.min_group:
            raise UserError(f"its policy requires groups of {self.min_group}. Use --set min-group={self.min_group}.")
        if settings.secure_aggregation and (unmasked := [name for name in settings.clear if name not in self.clear]):
            raise UserError(f"its policy does not list '{unmasked[0]}' under `clear`, so that must not go unmasked")
        if self.max_epsilon and not settings.epsilon and not only_a_target:
            raise UserError(f"its policy requires an epsilon, and allows {self.max_epsilon:g} over all runs")

    def check_unprotected(self, names: set[str]) -> None:
        """For what would leave neither masked nor noised, such as all that a target sends."""
        if (self.secure_aggregation or self.max_epsilon) and (refused := names - set(self.clear)):
            raise UserError(f"its policy does not list '{min(refused)}' under `clear`, so that must not go unprotected")

    def describe(self) -> list[str]:
        """For the site's log."""
        lines = [
            "It runs only the fedshift that is installed here, and methods that were approved."
            if self.strict
            else "Warning: it runs whatever code the operator sends. To stop that, set strict = true in site.toml."
        ]
        if self.methods:
            lines.append(f"It allows only the methods {', '.join(self.methods)}.")
        if self.secure_aggregation:
            lines.append(f"It requires secure aggregation over {self.min_group} or more sites.")
        if self.clear:
            lines.append(f"It consents to sending {', '.join(self.clear)} unmasked.")
        return lines
