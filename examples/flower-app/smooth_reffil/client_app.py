"""The ClientApp, with a mod that logs the size of every message."""

from flwr.clientapp.mod import message_size_mod

from fedshift.flower import client_app

app = client_app(mods=[message_size_mod])
