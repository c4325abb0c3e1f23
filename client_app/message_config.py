"""What the server says in a message's config record about the work that it wants."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Json

from fedshift.client_app.state import Position
from fedshift.common.config.options import dashed
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.privacy.protocol import Call
from fedshift.common.results.history import Event

_AFTER_EVERY_STAGE = 10**6


class MessageConfig(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=dashed)

    client: str
    task: int
    round: int
    server_round: int
    stage: str = ""
    stage_number: int = _AFTER_EVERY_STAGE
    audience: str = ""
    clients: int = 1  # that have training images in this task
    fixed: str = ""  # a hash of the weights that do not train, and so are left out
    store: Path = Path()  # for the state of simulated clients
    stored: Json[dict[str, Position]] = {}  # the last step at which each client is known to have stored state
    calibration: Json[Calibration] | None = None
    shared: list[str] = []  # the domains that several sites score, and whose counts are masked apart
    own_heads: bool = False  # whether to score with the site's own
    ahead: bool = False  # whether to score the domains that the model has not learnt, in place of the others
    untrained: bool = False  # whether to score the network as it was before any training
    summed: list[str] = []  # the clients whose images are in the sums that come with the message
    was_masked: bool = False  # whether those were masked
    history: Json[list[Event]] = []  # of the model that is delivered
    secure: Json[Call] | None = None

    @property
    def step(self) -> Position:
        return self.server_round, self.stage_number
