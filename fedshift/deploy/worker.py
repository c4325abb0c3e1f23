"""The process in which a site answers the messages of one run.

It keeps the images' index, the backbone and whatever is on the card from one message to the next. It ends with the
run, and leaves nothing behind. The pipes to it carry only objects that the site's own processes have made.
"""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedshift.common.activity import Activity, activity
from fedshift.common.errors import UserError
from fedshift.common.flower import codes
from fedshift.common.flower.fleet import App
from fedshift.common.wire import REFUSAL
from fedshift.deploy.approval import vet

_SLOW_IMPORTS = ("fedshift.client_app.app", "torch._dynamo", "timm")  # An optimiser imports the second.


class Worker:
    """It starts before its run is known, so that PyTorch is imported by then."""

    def __init__(self) -> None:
        self._messages, their_messages = Pipe()
        self._activities, their_activities = Pipe(duplex=False)
        theirs = [their_messages.fileno(), their_activities.fileno()]
        self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__, *map(str, theirs)], pass_fds=theirs)
        their_messages.close()
        their_activities.close()
        self._activity = Activity()

    def give(self, app: App, message: Message) -> None:
        self.activity()  # What it did before is of no interest.
        self._activity = Activity()
        self._messages.send((app, message))

    def reply(self, patience: float) -> Message | None:
        """Raises EOFError or ConnectionError if the process has died."""
        return self._messages.recv() if self._messages.poll(patience) else None

    def activity(self) -> Activity:
        while self._activities.poll():
            self._activity = self._activities.recv()
        return self._activity

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def end(self) -> int:
        """What it stores is written atomically, so it needs no notice."""
        self._process.kill()
        self._messages.close()
        self._activities.close()
        return self._process.wait()


def _report(activities: Connection) -> None:
    try:
        while True:
            activities.send(activity)
            time.sleep(0.5)
    finally:
        os._exit(1)  # The site has gone.


def _load(app: App) -> tuple[ClientApp, Context]:
    """A strict site installs and imports nothing of the run's bundle but the files that it has approved."""
    from fedshift.client_app.app import app as installed

    known = app.context
    if not known.node_config["strict"]:
        return app.load(), app.configured()
    code = vet(app.bundle, *(Path(str(known.node_config[key])) for key in ("bundle", "state")))
    return installed, Context(known.run_id, known.node_id, known.node_config | {"code": str(code)}, known.state, {})


def _log(app: App, message: Message, reply: Message) -> None:
    from fedshift.client_app.node import Node
    from fedshift.client_app.sent_log import log_reply

    node = Node.model_validate(app.context.node_config)
    log_reply(node, dict(message.content.config_records.get("config") or {}), reply)


def _answer(messages: Connection) -> None:
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    loaded = None
    while True:
        app, message = messages.recv()
        try:
            loaded = loaded or _load(app)
            client_app, context = loaded
            reply = client_app(message, context)
        except UserError as error:
            print(f"Refused a run: {error}", flush=True)
            reply = Message(Error(codes.CLIENT_RAISED, f"{REFUSAL}{error}"), reply_to=message)
            _log(app, message, reply)
        except Exception as error:
            traceback.print_exception(error)
            reason = f"{type(error).__name__}; its own log has the details"
            reply = Message(Error(codes.CLIENT_RAISED, reason), reply_to=message)
        messages.send(reply)
        del message, reply
        activity.begin("starting")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the site too, which ends this process.
    threading.Thread(target=_report, args=[Connection(int(sys.argv[2]))], daemon=True).start()
    try:
        _answer(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(1)
