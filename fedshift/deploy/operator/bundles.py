"""A deployment's folder: the authority, and one bundle per machine with only that machine's secrets."""

import hashlib
import ipaddress
import re
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import tomli_w

from fedshift.common.errors import UserError, suggest
from fedshift.common.privacy.keys import INVITATION, PEERS, read_public_key
from fedshift.common.protocol.site_messages import NAME_PATTERN
from fedshift.common.storage.files import read_toml
from fedshift.common.storage.formats import SERVER_BUNDLE, SITE_BUNDLE
from fedshift.deploy.operator.certificates import issue_certificates, write_secret
from fedshift.deploy.server.registry import INVITED, invitation_hash, members

PORT, CONTROL_PORT = 8443, 8000
SERVER_FILE, SITE_FILE = "server.toml", "site.toml"
BACKBONES = "backbones"
_TEMPLATES = Path(__file__).parents[1] / "templates"
_ADVICE: dict[type[OSError], str] = {
    PermissionError: "Only its owner can. For a container, set FEDSHIFT_USER to that user.",
    FileNotFoundError: "`fedshift deploy init` writes it.",
}


def create(folder: Path, host: str, port: int, sites: Sequence[str]) -> None:
    address = _address(host, port)
    _check_names(sites, taken=[])
    if folder.exists() and not (folder.is_dir() and not any(path.is_file() for path in folder.rglob("*"))):
        raise UserError(f"{folder} is not an empty folder. To change its sites, use `fedshift deploy add` or `revoke`.")
    authority = folder / "authority"
    server = folder / "server"
    _make_private(authority)
    _make_private(server)
    (server / "sites").mkdir(0o700, exist_ok=True)
    issue_certificates(authority, server, host)
    settings = SERVER_BUNDLE.stamped({"address": address, "port": port, "control-port": CONTROL_PORT})
    (server / SERVER_FILE).write_text(tomli_w.dumps(settings))
    _copy_template("server.yaml", server / "compose.yaml", port=port, project=_project(server, "server"))
    for name in sites:
        add(folder, name)


def add(folder: Path, name: str, public_key: Path | None = None) -> Path:
    """Return the new site's bundle. It has an invitation, unless the site has given its `public_key` already."""
    server = folder / "server"
    bundle = folder / "sites" / name
    described = read_bundle(server / SERVER_FILE)
    _check_names([name], taken=list(members(server)))
    if bundle.exists() and any(path.is_file() for path in bundle.rglob("*")):
        raise UserError(f"{bundle} exists already. Move it away first.")
    if public_key:
        known = server.glob("*/*.pub")
        if read_public_key(public_key) in map(read_public_key, known):
            raise UserError(f"The key in {public_key} is, or was, in use here. Each site needs a new key of its own.")
    _make_private(bundle)
    shutil.copy(server / "ca.crt", bundle)
    values = {"site": name, "address": described["address"]}
    stamp = tomli_w.dumps(SITE_BUNDLE.stamped({})).strip()
    _copy_template("site.toml", bundle / SITE_FILE, stamp=stamp, **values)
    _copy_template("site.yaml", bundle / "compose.yaml", project=_project(server, name))
    _copy_template("site.gpu.yaml", bundle / "compose.gpu.yaml")
    if (server / BACKBONES).is_dir():
        shutil.copytree(server / BACKBONES, bundle / BACKBONES, dirs_exist_ok=True)
    for stale in (server / "sites" / f"{name}{ending}" for ending in (".pub", INVITED)):
        stale.unlink(missing_ok=True)
    if public_key:
        shutil.copyfile(public_key, server / "sites" / f"{name}.pub")
    else:
        invitation = secrets.token_urlsafe(32)
        write_secret(bundle / INVITATION, f"{invitation}\n".encode())
        (server / "sites" / f"{name}{INVITED}").write_text(f"{invitation_hash(invitation)}\n")
    return bundle


def _project(server: Path, machine: str) -> str:
    """Compose names a volume after this. Otherwise it takes the folder's name, which may change or recur."""
    unique = hashlib.sha256((server / "ca.crt").read_bytes() + machine.encode()).hexdigest()[:8]
    return f"fedshift-{machine.lower().replace('.', '-')}-{unique}"


def revoke(folder: Path, name: str) -> None:
    """`folder` is the deployment's, or the server's bundle on its own machine."""
    server = folder if (folder / SERVER_FILE).exists() else folder / "server"
    if name not in (entries := members(server)):
        raise UserError(f"There is no site '{name}'. {suggest(name, entries)}")
    revoked = server / "revoked"
    revoked.mkdir(exist_ok=True)
    entries[name].rename(revoked / f"{name}.{len(list(revoked.iterdir())) + 1}{entries[name].suffix}")
    for pinned in folder.glob(f"sites/*/{PEERS}/{name}.pub"):
        pinned.unlink()


def read_bundle(path: Path) -> dict[str, Any]:
    """The settings in a server's or a site's file."""
    form = SERVER_BUNDLE if path.name == SERVER_FILE else SITE_BUNDLE
    settings = read_toml(path, form, _ADVICE)
    settings.pop(form.writer_key, None)
    return settings


def _make_private(folder: Path) -> None:
    """A folder for a key, which stays out of git wherever the folder is copied."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    (folder / ".gitignore").write_text(f"*.key\n/{BACKBONES}/\n")


def _copy_template(name: str, destination: Path, port: int = PORT, project: str = "", **values: object) -> None:
    """A compose template is a valid file as it stands, since the demo extends it."""
    text = (_TEMPLATES / name).read_text().replace(str(PORT), str(port)).replace("fedshift-project", project)
    destination.write_text(Template(text).substitute(values) if values else text)


def _address(host: str, port: int) -> str:
    try:
        return f"[{host}]:{port}" if ipaddress.ip_address(host).version == 6 else f"{host}:{port}"
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", host):
            raise UserError(f"--host must be a host name or an IP address, without a port, not {host!r}.") from None
    return f"{host}:{port}"


def _check_names(names: Sequence[str], taken: list[str]) -> None:
    if not names:
        raise UserError("Name at least one site, as in --sites a,b,c.")
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name):
            raise UserError(
                f"A site's name has letters, digits, '.', '_' and '-', and starts with a letter or digit: {name!r}."
            )
        if name.lower() in map(str.lower, taken):
            raise UserError(f"There is already a site '{name}'.")
        taken.append(name)
