"""The two apps that `flwr run` loads.

Flower loads them in two threads. It takes a lock for that, but looks a module up before it does, which imports the
module's package. So this one is in no package: otherwise one thread may meet a half-imported `fedshift`.
"""

from fedshift.flower import client_app, server_app

client = client_app()
server = server_app()
