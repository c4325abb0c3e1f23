"""A real site's log of all that it sends."""

import json
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from flwr.app import Error, Message

from fedshift.client_app.privacy.releases import Releases
from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.errors import DiskFullError, RefusalError
from fedshift.common.flower import codes
from fedshift.common.privacy import protocol
from fedshift.common.protocol.wire import layout_of
from fedshift.common.storage import formats
from fedshift.common.storage.files import make_private

SENT_LOG = "sent.jsonl"


def discreet(error: Exception) -> Error:
    """What the server may know of an error. Its text, and even its type, could tell of file names or values."""
    if isinstance(error, RefusalError):
        print(f"Refused: {error}", file=sys.stderr)
        return Error(codes.REFUSED, str(error))
    traceback.print_exception(error)
    if isinstance(error, DiskFullError):
        return Error(codes.REFUSED, "its disk is full")
    return Error(codes.CLIENT_RAISED, "it failed; its own log says why")


def log_reply(node: SiteConfig, request: dict[str, Any], reply: Message) -> None:
    """Called before a reply leaves. If the log cannot be written, nothing is sent."""
    entry = formats.SENT_LOG.stamped({"time": datetime.now(UTC).isoformat(timespec="seconds")})
    entry |= {"run": json.loads(request.get("run-plan", "{}")).get("run"), "round": request.get("server-round")}
    entry["stage"] = request.get("stage") or reply.metadata.message_type
    if protocol.KEY in request:
        entry["masking_step"] = json.loads(request[protocol.KEY]).get("step")
    if reply.has_error():
        entry["error"] = reply.error.reason
    else:
        entry["records"] = [
            {
                "kind": kind,
                "masked": kind == protocol.MASKED,
                "bytes": record.count_bytes(),
                "shapes": {name: shape for name, _, shape in layout_of(record)},
            }
            for kind, record in reply.content.array_records.items()
        ]
        small: tuple[Any, ...] = (*reply.content.metric_records.values(), *reply.content.config_records.values())
        entry["values"] = {key: value for record in small for key, value in record.items()}
        entry["values"].pop(protocol.KEY, None)  # Shares of secrets must not outlast their sum.
        if entry["records"] and (spent := Releases(node.private_folder, node, "").spent()):
            entry["budget"] = {"epsilon_spent": spent, "max_epsilon": node.max_epsilon, "delta": node.max_delta}
    make_private(node.state)
    with (node.state / SENT_LOG).open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
