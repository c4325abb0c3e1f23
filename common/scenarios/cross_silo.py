"""All the domains are learnt together, from the start."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedshift.common.config.groups import Clients, Silos, Supervised
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.names import match_domain
from fedshift.common.results.results_file import Accuracy, Results
from fedshift.common.scenarios.base import Closing, Columns, apart
from fedshift.common.scenarios.supervised import SupervisedScenario
from fedshift.common.storage.run_folder import RunFolder

TASK = "all sites"


def is_held_out(settings: Settings, site: str, domain: str) -> bool:
    """A real site may hold several domains, so `hold-out` can name either."""
    return settings.hold_out is not None and match_domain(settings.hold_out, [site, domain]) is not None


class CrossSilo(SupervisedScenario):
    name = "cross-silo"
    groups = (Supervised, Clients, Silos)
    trains_all_at_once = True
    implied_by = ("hold-out",)
    headline = ("last", "unseen_accuracy")

    def settle(self, settings: Settings, chosen_in: Callable[[str], int]) -> Settings:
        if chosen_in("clients-per-round") < 0:  # The presets sample clients as the incremental papers do.
            settings = settings.model_copy(update={"clients_per_round": None})
        if (settings.calibration or settings.pooled) and chosen_in("site-heads") < 0:
            return settings.model_copy(update={"site_heads": False})
        return settings

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.site_heads and settings.calibration:
            raise UserError("`calibration` and `sensitivity` fit the shared model only. Set site-heads=false.")
        if (settings.label_skew or settings.partitioner) and not settings.clients_per_domain:
            raise UserError("label-skew and partitioner cut a domain into clients. Set clients-per-domain too.")
        if settings.pooled and settings.deployed:
            raise UserError("Real sites cannot pool their images. pooled=true is for simulations.")

    def as_methods_see(self, settings: Settings) -> Settings:
        """Methods take each domain for a task, and here there is only one."""
        return settings.model_copy(update={"domains": (TASK,)})

    def continued(self, run: Path, is_simulated: bool) -> dict[str, Any]:
        """A simulation keeps one client for each domain."""
        if RunFolder(run).site_weights.exists():
            raise UserError(
                f"The sites of the simulation in {run} have weights of their own, so it cannot be continued."
            )
        return {"clients": 1, "clients-per-round": 1, "new-clients": 1, "transition": 0} if is_simulated else {}

    def busy_clients(self, settings: Settings) -> int:
        return len(settings.domains) * (settings.clients_per_domain or 1)

    def introduce(self, settings: Settings) -> str:
        together = " + ".join(name for name in settings.domains if name != settings.hold_out)
        return f"{together}, with {settings.hold_out} held out" if settings.hold_out else together

    def figures(self, settings: Settings, scores: list[Accuracy]) -> dict[str, Any]:
        figures = super().figures(settings, scores) | {"hold_out": settings.hold_out}
        figures["last"] = scores[-1].pooled_accuracy if scores else None
        if settings.hold_out and scores:
            figures |= scores[-1].model_dump(include={"seen_accuracy", "unseen_accuracy"})
        return figures

    def conclude(self, results: Results, folder: Path) -> Closing:
        """The table of scores that every run prints says the rest."""
        closing = Closing("", [])
        if results.unseen_accuracy is not None and results.seen_accuracy is not None:
            closing.lines.append(
                f"{results.hold_out} never trained. Accuracy is {results.unseen_accuracy:.2f} there, "
                f"and {results.seen_accuracy:.2f} at the other sites."
            )
        return closing

    def final_accuracy(self, results: Results) -> float | None:
        return results.unseen_accuracy if results.hold_out else results.last

    def variant(self, results: Results) -> str | None:
        return results.hold_out

    def scored_on(self, results: Results) -> str:
        return "unseen" if results.hold_out else results.scored_on

    def table(self, rows: Sequence[Sequence[Results]]) -> tuple[str, list[Columns]]:
        first = rows[0][0]
        if first.hold_out:
            return "Accuracy (%) at the site that was held out, after the last round", self._by_variant(rows)
        tables = []
        for runs in rows:
            columns = {name: [x for run in runs for x in self.accuracies(run, name)] for name in sorted(first.domains)}
            columns[apart("Pooled", first.domains)] = [run.last for run in runs if run.last is not None]
            tables.append(columns)
        return f"Each site's {first.scored_on} accuracy (%) after the last round", tables
