"""The ServerApp. Its settings are in pyproject.toml."""

from fedshift.flower import server_app

app = server_app()
