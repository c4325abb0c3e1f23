"""Each scenario's tasks, and who takes part in a stage.

May import: common, server_app.schedule, server_app.sites.
"""

from fedshift.server_app.scenarios.adaptation import AdaptationSchedule
from fedshift.server_app.scenarios.cross_silo import CrossSiloSchedule
from fedshift.server_app.scenarios.incremental import IncrementalSchedule
from fedshift.server_app.schedule import Schedule

SCHEDULES: dict[str, type[Schedule]] = {
    "incremental": IncrementalSchedule,
    "adaptation": AdaptationSchedule,
    "cross-silo": CrossSiloSchedule,
}
