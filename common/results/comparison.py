"""What a comparison finds at one site. docs/guides/study.md describes its models. Nothing here imports torch."""

from pydantic import BaseModel

from fedshift.common.results.scores import Interval, Scores

ARMS = ("alone", "federated", "personal", "pooled", "unseen")
GAPS = (("personal", "alone"), ("federated", "alone"), ("federated", "pooled"), ("unseen", "alone"))


class Gap(BaseModel, allow_inf_nan=False):
    difference: float
    interval: Interval | None


Gaps = dict[str, Gap | None]  # by figure


class SiteComparison(BaseModel):
    scores: dict[str, Scores]  # by model
    differences: dict[str, Gaps]  # by pair of models, as in "personal - alone"
    by_image: bool = False  # whether its patients are unknown
