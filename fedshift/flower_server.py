"""The ServerApp under the name that pyproject.toml gives Flower. flower_client.py says why."""

from fedshift.server_app.app import app as _app

app = _app
