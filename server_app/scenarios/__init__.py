"""Each scenario's side of the server."""

from fedshift.server_app.scenarios.adaptation import AdaptationSchedule
from fedshift.server_app.scenarios.cross_silo import CrossSiloSchedule
from fedshift.server_app.scenarios.incremental import IncrementalSchedule
from fedshift.server_app.schedule import Schedule

SCHEDULES: dict[str, type[Schedule]] = {
    "incremental": IncrementalSchedule,
    "adaptation": AdaptationSchedule,
    "cross-silo": CrossSiloSchedule,
}
