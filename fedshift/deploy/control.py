"""The operator's connection to the SuperLink, which exists only on the server's loopback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest, UnregisterNodeRequest
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedshift.common.errors import RunError, UserError
from fedshift.deploy.bundles import SERVER_FILE, enrolled, read_bundle
from fedshift.deploy.keys import read_public_key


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
