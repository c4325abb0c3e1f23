"""The operator's side of the SuperLink's Control API: nodes, runs and their logs."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import count

import httpx
import tomli_w
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import fab_to_proto, user_config_to_proto
from flwr.proto import control_pb2 as requests
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext

from fedshift.common.flower.busy import RepeatWhileBusy

TOKEN_HEADER = "Fedshift-Operator"
TOKEN_VARIABLE = "FEDSHIFT_OPERATOR_TOKEN"  # It tells the SuperLink what that header must be.
_PAGE = 200  # runs


@dataclass(frozen=True)
class _ShowToken:
    token: str

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers[TOKEN_HEADER] = self.token
        return call_next(context)


@dataclass(frozen=True)
class KnownNode:
    id: int
    name: str
    status: str
    key: bytes

    def has_key(self, key: ec.EllipticCurvePublicKey) -> bool:
        return self.key == public_key_to_bytes(key)


@dataclass(frozen=True)
class KnownRun:
    id: int
    submitted: datetime
    is_finished: bool
    config: dict[str, str]


class Control:
    """Every call may raise one of httpx's errors."""

    def __init__(self, address: str, authority: bytes, token: str) -> None:
        self._client = ControlHttpClient.from_server_address(
            address, insecure=False, root_certificates=authority, interceptors=[_ShowToken(token), RepeatWhileBusy()]
        )

    def close(self) -> None:
        self._client.close()

    def nodes(self) -> list[KnownNode]:
        listed = self._client.ListNodes(requests.ListNodesRequest()).nodes_info
        nodes = [KnownNode(node.node_id, node.name, node.status, node.public_key) for node in listed]
        return [node for node in nodes if node.status != "unregistered"]

    def register(self, name: str, key: ec.EllipticCurvePublicKey) -> None:
        self._client.RegisterNode(requests.RegisterNodeRequest(public_key=public_key_to_bytes(key), name=name))

    def unregister(self, node: int) -> None:
        self._client.UnregisterNode(requests.UnregisterNodeRequest(node_id=node))

    def runs(self) -> list[KnownRun]:
        """Oldest first. The SuperLink lists them in pages."""
        runs: dict[int, KnownRun] = {}
        for skip in count(step=_PAGE):
            page = self._client.ListRuns(requests.ListRunsRequest(limit=_PAGE, skip=skip)).run_dict
            for number, run in page.items():
                config = {key: value.string for key, value in run.override_config.items()}
                runs[number] = KnownRun(
                    number, datetime.fromisoformat(run.pending_at), run.status.status == "finished", config
                )
            if len(page) < _PAGE:
                break
        return sorted(runs.values(), key=lambda run: run.submitted)

    def start(self, files: dict[str, bytes], config: dict[str, str]) -> int:
        """Start the Flower app whose job_server.py and job_client.py each have an `app`, and return the run's id."""
        app = {"publisher": "fedshift", "components": {"serverapp": "job_server:app", "clientapp": "job_client:app"}}
        project = {
            "project": {"name": "fedshift-job", "version": "1.0.0", "description": "A fedshift run", "license": "MIT"},
            "tool": {"flwr": {"app": app | {"config": dict.fromkeys(config, "")}}},
        }
        content = build_fab_from_files({**files, "pyproject.toml": tomli_w.dumps(project).encode()})[0]
        fab = fab_to_proto(Fab(hashlib.sha256(content).hexdigest(), content, {}))
        request = requests.StartRunRequest(fab=fab, override_config=user_config_to_proto(dict(config)))
        return self._client.StartRun(request).run_id

    def stop(self, run: int) -> None:
        self._client.StopRun(requests.StopRunRequest(run_id=run))

    def log(self, run: int) -> Iterator[str]:
        """The run's log, piece by piece, until the run has finished."""
        seen, finished = 0.0, False
        while not finished:
            status = self._client.ListRuns(requests.ListRunsRequest(run_id=run)).run_dict[run].status.status
            finished = status == "finished"
            for part in self._client.StreamLogs(requests.StreamLogsRequest(run_id=run, after_timestamp=seen)):
                yield part.log_output
                seen = max(seen, part.latest_timestamp + 1e-6)
            time.sleep(0.2)
