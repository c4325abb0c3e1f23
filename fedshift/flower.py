"""The two halves of a Flower app that runs fedshift. docs/guides/flower.md shows how to use them."""

from collections.abc import Iterable

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedshift.client_app.app import build_app as _build_client_app
from fedshift.common.flower.mods import Mod, check_mods
from fedshift.common.flower.runtime import app_folder, prepare_the_simulation
from fedshift.server_app.app import build_app as _build_server_app

__all__ = ["Mod", "client_app", "server_app"]


def client_app(mods: Iterable[Mod] | None = None) -> ClientApp:
    """The ClientApp. Every message passes through `mods`, of which the first is outermost."""
    mods = list(mods or ())
    check_mods(mods)
    prepare_the_simulation()
    return _build_client_app(mods, app_folder())


def server_app() -> ServerApp:
    """The ServerApp. It takes the method and all other settings from Flower's run config."""
    return _build_server_app()
