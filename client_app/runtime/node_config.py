"""From a Flower node's config to a real site's, with defaults for a stock SuperNode."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.config.validation import validate
from fedshift.common.errors import RefusalError, UserError
from fedshift.common.protocol.site_messages import NAME_PATTERN
from fedshift.common.storage.files import state_home
from fedshift.datasets.patients.personal_names import refuse_personal_names

_FLOWERS_KEYS = ("partition-id", "num-partitions")


def is_a_real_site(node_config: Mapping[str, Any]) -> bool:
    return "site" in node_config or "data" in node_config


def site_config(node_config: Mapping[str, Any], called: str, app_folder: Path | None) -> SiteConfig:
    """`called` is the server's name for the node. `app_folder` is that of a Flower app, whose code runs here anyway."""
    given = {key: value for key, value in node_config.items() if key not in _FLOWERS_KEYS}
    given |= {key: Path(str(given[key])).expanduser().absolute() for key in given.keys() & {"data", "state"}}
    defaults: dict[str, Any] = {"site": called if re.match(NAME_PATTERN, called) else "unnamed"}
    if "data" in given:
        defaults["state"] = state_home() / "supernodes" / hashlib.sha256(bytes(given["data"])).hexdigest()[:16]
    if app_folder:
        defaults |= {"strict": False, "code": app_folder}
    try:
        return validate(SiteConfig, defaults | given)
    except UserError as error:
        raise RefusalError(f"its node config is wrong: {error}") from None


def introduce(node_config: Mapping[str, Any], node: SiteConfig | None) -> dict[str, Any]:
    """What a stock SuperNode tells the server before a run."""
    if node is None:
        return {"has-data": False}
    if not node.data.exists():
        raise RefusalError("the `data` of its node config does not exist on its machine")
    site = node.site if "site" in node_config else ""
    return {"has-data": True, "site": site, "folder": _plain_name(node), "can-mask": node.bundle is not None}


def _plain_name(node: SiteConfig) -> str:
    """That of the data, unless it could be a person's."""
    name = node.data.name.partition(".")[0]
    try:
        refuse_personal_names("", {name: ()}, node.names)
    except UserError:
        return ""
    return name
