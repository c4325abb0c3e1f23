"""The operator's connection to the SuperLink, which exists only on the server's loopback."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import httpx
from flwr.proto.control_pb2 import (
    ListNodesRequest,
    ListRunsRequest,
    RegisterNodeRequest,
    StopRunRequest,
    UnregisterNodeRequest,
)
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedshift.common.config.request import Request
from fedshift.common.errors import RunError, UserError
from fedshift.common.record.results import mark_ended
from fedshift.deploy.bundles import SERVER_FILE, enrolled, read_bundle
from fedshift.deploy.keys import read_public_key


@dataclass(frozen=True)
class Submission:
    """A run that the SuperLink knows. Unless `deploy run` started it, it has no folders."""

    id: int
    submitted: datetime
    folder: Path | None = None
    scratch: Path | None = None


@contextmanager
def control(bundle: Path) -> Iterator[ControlHttpClient]:
    address = f"127.0.0.1:{read_bundle(bundle / SERVER_FILE)['control-port']}"
    client = ControlHttpClient.from_server_address(
        server_address=address, insecure=False, root_certificates=(bundle / "ca.crt").read_bytes(), interceptors=[]
    )
    try:
        yield client
    except httpx.HTTPError as error:
        raise RunError(f"The server at {address} does not answer ({error}). Run this where it runs.") from error
    finally:
        client.close()


def registered(client: ControlHttpClient) -> list[NodeInfo]:
    return [node for node in client.ListNodes(ListNodesRequest()).nodes_info if node.status != "unregistered"]


def unfinished(client: ControlHttpClient) -> list[Submission]:
    found = []
    for number, run in client.ListRuns(ListRunsRequest()).run_dict.items():
        if run.status.status == "finished":
            continue
        config = {key: value.string for key, value in run.override_config.items()}
        submitted = datetime.fromisoformat(run.pending_at)
        if config.keys() >= {"request", "outcome"}:
            folder, scratch = Request.from_json(config["request"]).out, Path(config["outcome"]).parent
            found.append(Submission(number, submitted, folder, scratch))
        else:
            found.append(Submission(number, submitted))
    return found


def end_orphaned_runs(bundle: Path, started: datetime) -> None:
    """The runs from before the server `started` died with it, but sites would go on serving them."""
    with control(bundle) as client:
        for run in [run for run in unfinished(client) if run.submitted < started]:
            with suppress(httpx.HTTPStatusError):  # The SuperLink has noticed it too.
                client.StopRun(StopRunRequest(run_id=run.id))
            if run.folder:
                with suppress(UserError, OSError):
                    mark_ended(run.folder, "failed", "The server was restarted.")
                print(f"The run in {run.folder} was cut off. Continue it with `deploy run --resume`.", flush=True)


def reconcile(bundle: Path) -> list[str]:
    """Make the SuperLink's nodes those of the bundle's `sites` folder, and say what changed or went wrong."""
    wanted, said = {}, []
    for name, path in enrolled(bundle).items():
        try:
            wanted[name] = public_key_to_bytes(read_public_key(path))
        except UserError as error:  # It may be half copied, and Flower never takes an unregistered key back.
            return [f"No site is changed: {error}"]
    with control(bundle) as client:
        for node in registered(client):
            if wanted.get(node.name) == node.public_key:
                del wanted[node.name]
            else:
                client.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
                said.append(f"Revoked {node.name or node.node_id}.")
        for name, key in wanted.items():
            try:
                client.RegisterNode(RegisterNodeRequest(public_key=key, name=name))
                said.append(f"Registered {name}.")
            except httpx.HTTPStatusError:
                said.append(f"The SuperLink refuses the key of {name}. A key that was revoked cannot come back.")
    return said
