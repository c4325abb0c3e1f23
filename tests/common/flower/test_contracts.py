"""What common/flower/ assumes of Flower and Ray. If an upgrade breaks one of these, start with the module it names.

The deployment and engine tests then exercise the same code against a real SuperLink and a real Ray.
"""

import inspect
import re

import pytest
import ray
import torch
from flwr.app import Message, RecordDict
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.serverapp.strategy import FedAdam, FedAvgM
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.superlink.grid import HttpGrid
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedshift.common.flower import codes, control, fleet
from fedshift.common.flower.download import Download, LostMessageError
from fedshift.common.flower.stock import aggregate_with, memory_of
from fedshift.common.protocol.wire import pack, unpack
from fedshift.launch.engines.inline import InlineGrid


def test_the_codes_on_the_wire_have_not_moved():
    assert (codes.UNKNOWN, codes.CLIENT_RAISED, codes.UNDELIVERED) == (0, 2, 3)


def test_grid_gives_ids_that_replies_refer_to():
    grid = InlineGrid()
    (key,) = grid.push_messages([message := Message(RecordDict(), 2, "train")])
    assert Message(RecordDict(), reply_to=message).metadata.reply_to_message_id == key


def test_download_assembles_a_message_from_its_pieces():
    InlineGrid()
    message = Message(RecordDict({"weights": pack({"x": torch.arange(5.0)})}), 2, "train")
    pieces, there = get_all_nested_objects(message), []

    def pull(key):
        return PullObjectResponse(object_found=True, object_available=bool(there), object_content=pieces[key].deflate())

    download = Download(get_object_tree(message))
    assert download.advance(pull) is None
    there.append(True)
    assert unpack(download.advance(pull).content["weights"])["x"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(LostMessageError):
        Download(get_object_tree(message)).advance(lambda key: PullObjectResponse(object_found=False))


@pytest.mark.parametrize(("module", "client"), [(control, ControlHttpClient), (fleet, FleetHttpClient)])
def test_control_and_fleet_call_only_what_the_clients_have(module, client):
    called = set(re.findall(r"_client\.([A-Z]\w+)", inspect.getsource(module)))
    assert called
    assert called <= set(dir(client))


def test_inbox_finds_the_client_of_a_deployed_grid():
    assert "_runtime_client" in inspect.getsource(HttpGrid)
    assert "self.node" in inspect.getsource(HttpGrid)


def test_a_private_ray_finds_its_hook():
    assert '"_temp_dir"' in inspect.getsource(ray.init)


@pytest.mark.parametrize(
    ("strategy", "attributes"),
    [
        (FedAdam(), {"current_arrays/dict", "m_t/dict", "v_t/dict"}),
        (FedAvgM(server_momentum=0.9), {"current_arrays/record", "momentum_vector/list"}),
    ],
)
def test_stock_strategies_keep_their_memory_in_attributes(strategy, attributes):
    InlineGrid()
    aggregate_with(strategy, 1, {"w": torch.zeros(2)}, [{"w": torch.ones(2)}], [1])
    assert set(memory_of(strategy)) == attributes
