from flwr.app import Error, Message, RecordDict
from flwr.server.superlink.linkstate.utils import check_node_availability_for_in_message

from fedshift.common.flower import codes
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.messaging.exchange import Exchange, no_fault


def test_a_site_that_the_superlink_finds_gone_is_not_blamed_for_a_missed_heartbeat():
    InlineGrid()  # Flower makes no message outside a run.
    message = Message(RecordDict(), 2, "train")
    gone = check_node_availability_for_in_message({"key"}, {"key": message}, node_id_to_online_until={})["key"]
    result = Exchange()
    result.take("a", gone, no_fault)
    result.take("b", Message(Error(codes.UNKNOWN, "its worker died"), reply_to=message), no_fault)
    assert result.explain() == "a: it was restarted, or it went offline\nb: its worker died"
