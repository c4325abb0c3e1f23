"""The operator's side of the SuperLink's Control API: nodes, runs and their logs."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import tomli_w
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import fab_to_proto, user_config_to_proto
from flwr.proto import control_pb2 as requests
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric import public_key_to_bytes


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
    config: dict[str, str]


class Control:
    """Every call may raise one of httpx's errors."""

    def __init__(self, address: str, authority: bytes) -> None:
        self._client = ControlHttpClient.from_server_address(
            server_address=address, insecure=False, root_certificates=authority, interceptors=[]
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

    def unfinished_runs(self) -> list[KnownRun]:
        runs = []
        for number, run in self._client.ListRuns(requests.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                config = {key: value.string for key, value in run.override_config.items()}
                runs.append(KnownRun(number, datetime.fromisoformat(run.pending_at), config))
        return runs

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
