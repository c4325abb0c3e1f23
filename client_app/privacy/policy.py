"""What a site insists on. It stands in site.toml, and no message from the server can change it."""

from typing import Self

from pydantic import BaseModel, Field, field_validator, model_validator

from fedshift.common.config.options import MethodOptions, dashed, split_names
from fedshift.common.config.settings import Settings
from fedshift.common.errors import RefusalError
from fedshift.common.privacy.rules import SCORES


class Policy(BaseModel):
    """docs/guides/site.md describes the keys. The defaults are those of a real site."""

    model_config = MethodOptions.model_config

    min_shard: int = Field(10, ge=0)  # patients
    strict: bool = True
    methods: tuple[str, ...] = ()
    secure_aggregation: bool = False
    min_group: int = Field(3, ge=2)
    peers: tuple[str, ...] = ()
    clear: tuple[str, ...] = ()
    max_epsilon: float | None = Field(None, gt=0)
    max_delta: float = Field(1e-5, gt=0, lt=1)
    noise_sharers: int = Field(1, ge=1)
    max_image_size: int = Field(512, ge=8)
    max_cache_gb: float = Field(100, gt=0)

    _split_lists = field_validator("methods", "clear", "peers", mode="before")(split_names)

    @model_validator(mode="after")
    def _shared_noise_needs_masks(self) -> Self:
        if self.noise_sharers > 1 and not self.secure_aggregation:
            raise ValueError("noise-sharers above 1 needs secure-aggregation = true")
        return self

    @model_validator(mode="after")
    def _a_policy_needs_a_strict_site(self) -> Self:
        """The operator's code could undo any of it."""
        default = {name: field.default for name, field in Policy.model_fields.items()}
        raised = [name for name in ("min_shard", "min_group") if getattr(self, name) > default[name]]
        chosen = [name for name in ("methods", "secure_aggregation", "peers", "max_epsilon") if getattr(self, name)]
        if not self.strict and (keys := [*raised, *chosen]):
            raise ValueError(f"{dashed(keys[0])} protects nothing with strict = false. Remove one of the two")
        return self

    @property
    def min_cell(self) -> int:
        """The fewest patients behind anything that is said of one class."""
        return min(3, self.min_shard)

    @property
    def withholds_scores(self) -> bool:
        """Scores carry no noise, so they would get around a budget."""
        return self.max_epsilon is not None and SCORES not in self.clear

    def check_run(self, method: str, settings: Settings, only_a_target: bool) -> None:
        if self.methods and method not in self.methods:
            raise RefusalError(f"its policy allows only the methods {', '.join(self.methods)}, and not {method}")
        if self.secure_aggregation and settings.secure_aggregation is not True:
            raise RefusalError("its policy requires secure aggregation. Use --set secure-aggregation=true.")
        if settings.secure_aggregation and settings.min_group < self.min_group:
            raise RefusalError(f"its policy requires groups of {self.min_group}. Use --set min-group={self.min_group}.")
        unmasked = [name for name in settings.clear if name not in self.clear]
        if settings.secure_aggregation is True and unmasked:
            raise RefusalError(f"its policy does not list '{unmasked[0]}' under `clear`, so that must not go unmasked")
        if self.max_epsilon and not settings.epsilon and not only_a_target:
            raise RefusalError(f"its policy requires an epsilon, and allows {self.max_epsilon:g} over all runs")
        if settings.study:
            self.check_unprotected({SCORES})
        if settings.image_size > self.max_image_size:
            raise RefusalError(f"its policy allows an image-size of at most {self.max_image_size}")

    def check_unprotected(self, names: set[str]) -> None:
        """For what would leave neither masked nor noised, such as all that a target sends."""
        if (self.secure_aggregation or self.max_epsilon) and (refused := names - set(self.clear)):
            raise RefusalError(
                f"its policy does not list '{min(refused)}' under `clear`, so that must not go unprotected"
            )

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
        if self.min_shard:
            lines.append(f"It sends nothing that is made from fewer than {self.min_shard} patients.")
        if self.clear:
            lines.append(f"It consents to sending {', '.join(self.clear)} unmasked.")
        return lines
