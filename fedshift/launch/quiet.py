"""Runs that are part of something larger, and print little of their own."""

from pathlib import Path

from fedshift.common.config.request import Request
from fedshift.common.config.resolve import plan
from fedshift.common.errors import RunError
from fedshift.common.method import Server
from fedshift.common.protocol.roster import Roster
from fedshift.common.text import shown_lines
from fedshift.launch.engines.inline import InlineGrid
from fedshift.launch.supervisor import Supervisor
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method


class Silent(Observer):
    def summarise(self, server: Server) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def show_warning(self, text: str) -> None:
        pass


class _OfTheDataOnly(Silent):
    def tell_of_the_data(self, roster: Roster) -> None:
        for line in filter(None, (roster.account.reading, roster.account.passed_over)):
            print(shown_lines(line))
        for note in roster.notes:
            print(f"Warning: {shown_lines(note)}")


class QuietRuns:
    """Runs that share their start-up. The first inline one says how it has read the data; the others have logs."""

    def __init__(self, silent: bool = False) -> None:
        self._observer: type[Observer] = Silent if silent else _OfTheDataOnly
        self._supervisor = Supervisor()

    def __call__(self, request: Request) -> None:
        job = plan(request, find_method)
        if job.config.settings.engine == "inline":
            serve(InlineGrid(), job, self._observer())
            self._observer = Silent
            return
        job.out.parent.mkdir(parents=True, exist_ok=True)
        log = Path(f"{job.out}.log")
        self._supervisor.start(request, log)
        if self._supervisor.wait():
            raise RunError(f"A run has failed. See {log}")

    def close(self) -> None:
        self._supervisor.close()
