"""The two apps that `flwr run` loads.

Flower loads them in two threads. It takes a lock for that, but looks a module up before it does, which imports the
module's package. So this one is in no package: otherwise one thread may meet a half-imported `fedshift`.
"""

from fedshift.client_app.app import app as _client
from fedshift.server_app.app import app as _server

client = _client
server = _server
