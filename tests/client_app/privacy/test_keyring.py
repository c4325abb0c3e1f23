"""A site pins the other sites' keys, and obeys only the server's."""

import pickle
from dataclasses import replace

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedshift.client_app.privacy.keyring import Keyring
from fedshift.common.flower.signing import is_signed, sign
from fedshift.common.privacy.keys import fingerprint, public_key_text
from fedshift.common.protocol.wire import addressed, pack
from fedshift.deploy.operator import bundles
from fedshift.launch.engines.inline import InlineGrid

FIRST, SECOND = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))


def offer(**keys):
    return {name: public_key_text(key.public_key()) for name, key in keys.items()}


@pytest.fixture
def keyring(tmp_path):
    bundles.create(tmp_path / "federation", "h", 8443, ["a"])
    return Keyring("a", tmp_path / "federation/sites/a", tmp_path / "private")


def test_the_key_is_made_once_and_outside_the_bundle(keyring, tmp_path):
    keyring.make_key()
    first = keyring.key().public_key()
    keyring.make_key()
    assert keyring.key().public_key() == first
    assert keyring.key_file.is_relative_to(tmp_path / "private")


def test_a_new_site_is_shown_once_with_its_fingerprint(keyring):
    assert fingerprint(FIRST.public_key()) in keyring.learn(offer(b=FIRST))[0]
    assert keyring.learn(offer(b=FIRST)) == []


def test_a_revoked_key_counts_no_more(keyring):
    keyring.learn(offer(b=FIRST))
    assert "b was revoked" in keyring.learn({})[0]
    assert keyring.peers() == {}


@pytest.mark.parametrize("between", [offer(b=FIRST), {}])
def test_another_key_under_a_known_name_waits_for_the_administrator(keyring, between):
    keyring.learn(offer(b=FIRST))
    keyring.learn(between)
    assert "another key for b" in keyring.learn(offer(b=SECOND))[0]
    assert keyring.peers() == {}
    next(keyring.private_folder.glob("*/b.pub")).unlink()
    keyring.learn(offer(b=SECOND))
    assert keyring.peers() == {"b": SECOND.public_key()}


def test_a_list_of_peers_keeps_every_other_key_out(keyring):
    closed = replace(keyring, allowed=[fingerprint(FIRST.public_key())])
    closed.learn(offer(b=FIRST, c=SECOND))
    assert list(closed.peers()) == ["b"]


@pytest.fixture
def message():
    """Signed, and as it arrives over the wire."""
    InlineGrid()
    (sent,) = addressed({"a": 2}, "train", {"round": 1, "shared": []}, {"weights": pack({"x": torch.ones(3)})})
    sign(sent, FIRST)
    return inflate_object_from_contents(
        sent.object_id, {key: each.deflate() for key, each in get_all_nested_objects(sent).items()}
    )


def test_a_signature_holds_for_one_key_and_one_node(message):
    assert is_signed(message, FIRST.public_key(), 2)
    assert pickle.dumps(message)  # as on the way to a worker
    assert not is_signed(message, SECOND.public_key(), 2)
    assert not is_signed(message, FIRST.public_key(), 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda message: message.content["config"].update(round=2),
        lambda message: message.content.update(weights=pack({"x": torch.zeros(3)})),
        lambda message: setattr(message.metadata, "message_type", "evaluate"),
        lambda message: setattr(message.metadata, "ttl", 1e9),
        lambda message: setattr(message.metadata, "group_id", ""),
    ],
)
def test_any_change_breaks_it(message, change):
    change(message)
    assert not is_signed(message, FIRST.public_key(), 2)
