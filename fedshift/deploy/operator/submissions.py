"""The operator's connection to the SuperLink, which exists only on the server's loopback."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import httpx

from fedshift.common.config.request import Request
from fedshift.common.errors import RunError, UserError
from fedshift.common.flower.control import Control
from fedshift.common.privacy.keys import read_public_key, read_secret
from fedshift.common.results.results_file import mark_ended
from fedshift.deploy.operator.bundles import SERVER_FILE, read_bundle
from fedshift.deploy.server.registry import Registry

STOPPED = "130"  # the outcome of a run that the operator has stopped


@dataclass(frozen=True)
class Submission:
    """A run that the SuperLink knows. Unless `deploy run` started it, it has no folders."""

    id: int
    submitted: datetime
    is_finished: bool
    method: str = ""
    folder: Path | None = None
    scratch: Path | None = None


def operator_token(bundle: Path) -> str:
    """The operator is whoever can read the server's key."""
    return hmac.digest(read_secret(bundle / "server.key"), b"fedshift operator", "sha256").hex()


@contextmanager
def control(bundle: Path) -> Iterator[Control]:
    address = f"127.0.0.1:{read_bundle(bundle / SERVER_FILE)['control-port']}"
    client = Control(address, (bundle / "ca.crt").read_bytes(), operator_token(bundle))
    try:
        yield client
    except httpx.HTTPError as error:
        raise RunError(f"The server at {address} does not answer ({error}). Run this where it runs.") from error
    finally:
        client.close()


def submissions(client: Control) -> list[Submission]:
    found = []
    for run in client.runs():
        submission = Submission(run.id, run.submitted, run.is_finished)
        if run.config.keys() >= {"request", "outcome"}:
            request = Request.from_json(run.config["request"])
            scratch = Path(run.config["outcome"]).parent
            submission = replace(submission, method=request.get("method") or "", folder=request.out, scratch=scratch)
        found.append(submission)
    return found


def end_orphaned_runs(bundle: Path, started: datetime) -> None:
    """The runs from before the server `started` died with it, but sites would go on serving them."""
    with control(bundle) as client:
        for run in [run for run in submissions(client) if not run.is_finished and run.submitted < started]:
            with suppress(httpx.HTTPStatusError):  # The SuperLink has noticed it too.
                client.stop(run.id)
            if run.folder:
                with suppress(UserError, OSError):
                    mark_ended(run.folder, "failed", "The server was restarted.")
                print(f"The run in {run.folder} was cut off. Continue it with `deploy run --resume`.", flush=True)


def reconcile(registry: Registry) -> list[str]:
    """Make the SuperLink's nodes those of the registry, and say what changed or went wrong."""
    wanted, said = {}, []
    for name, path in registry.key_files().items():
        try:
            wanted[name] = read_public_key(path)
        except UserError as error:  # It may be half copied, and Flower never takes an unregistered key back.
            return [f"No site is changed: {error}"]
    with control(registry.bundle) as client:
        for node in client.nodes():
            if node.name in wanted and node.has_key(wanted[node.name]):
                del wanted[node.name]
            else:
                client.unregister(node.id)
                said.append(f"Revoked {node.name or node.id}.")
        for name, key in wanted.items():
            try:
                client.register(name, key)
                said.append(f"Registered {name}.")
            except httpx.HTTPStatusError:
                said.append(f"The SuperLink refuses the key of {name}. A key that was revoked cannot come back.")
    return said
