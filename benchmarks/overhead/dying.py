"""FedAvg, in which the site `west` is killed at each step of a masked sum in turn: one step in each round.

The step "confirm" is taken only after a site has dropped out, so it is not among them.
"""

import json
import os
import signal
from collections.abc import Callable
from typing import Any

from fedshift.client_app.privacy.secagg_client import SecAggClient
from fedshift.common.privacy.protocol import STEPS, Call
from fedshift.strategies.cross_silo.fedavg import FedAvg


def _fatal(step: Callable[..., Any]) -> Callable[..., Any]:
    def work_and_die(secagg: SecAggClient, call: Call, *more: Any) -> Any:
        answer, number = step(secagg, call, *more), json.loads(secagg.place)[1]
        marker = secagg.folder / f"died-at-{call.step}"
        if secagg.name == "west" and number == 1 + STEPS.index(call.step) and not marker.exists():
            marker.touch()
            os.kill(os.getppid(), signal.SIGKILL)  # That is the site's service, so its container ends.
            os._exit(1)
        return answer

    return work_and_die


SecAggClient.answer, SecAggClient.mask = _fatal(SecAggClient.answer), _fatal(SecAggClient.mask)  # type: ignore[method-assign]


class Dying(FedAvg):
    pass
