"""Exit statuses, and errors as one message instead of a traceback."""

import signal
import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from fedshift.common.errors import RunError, UserError
from fedshift.common.text import shown_lines

P = ParamSpec("P")


def exit_status(action: Callable[[], int | None]) -> int:
    """0 done, 1 the run failed, 2 bad settings or data, 130 interrupted."""
    try:
        return action() or 0
    except (UserError, RunError, OSError) as error:
        print(f"Error: {shown_lines(error)}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("\nStopped. To continue a run, use: fedshift run --resume --out FOLDER", file=sys.stderr)
        return 130


def reports_errors(command: Callable[P, int | None]) -> Callable[P, None]:
    """Make a command end with its `exit_status`."""

    @wraps(command)
    def guarded(*arguments: P.args, **options: P.kwargs) -> None:
        raise SystemExit(exit_status(lambda: command(*arguments, **options)))

    return guarded


def interrupt_on_signals() -> None:
    """Treat a request to end like Ctrl-C, so that a run is marked as stopped."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, signal.default_int_handler)
