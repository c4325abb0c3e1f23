"""A deployment's folder: the authority, and one bundle per machine with only that machine's secrets."""

import ipaddress
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedshift.common.errors import UserError, suggest
from fedshift.common.files import read_toml
from fedshift.common.privacy.keys import PEERS, read_public_key
from fedshift.common.sites import NAME_PATTERN
from fedshift.common.storage.formats import SERVER_BUNDLE, SITE_BUNDLE
from fedshift.deploy.keys import issue_certificates, new_site_key

PORT, CONTROL_PORT = 8443, 8000
SERVER_FILE, SITE_FILE = "server.toml", "site.toml"
BACKBONES = "backbones"
_TEMPLATES = Path(__file__).with_name("templates")
_ADVICE: dict[type[OSError], str] = {
    PermissionError: "Only its owner can. For a container, set FEDSHIFT_USER to that user.",
    FileNotFoundError: "`fedshift deploy init` writes it.",
}


def create(folder: Path, host: str, port: int, sites: Sequence[str], strict: bool = False) -> None:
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
    settings["strict"] = strict  # for sites that are added later
    (server / SERVER_FILE).write_text(tomli_w.dumps(settings))
    _copy_template("server.yaml", server / "compose.yaml", port=port)
    for name in sites:
        add(folder, name)


def add(folder: Path, name: str, public_key: Path | None = None) -> Path:
    """Enrol a site, and return its bundle. With its own `public_key`, its private key never leaves it."""
    server = folder / "server"
    bundle = folder / "sites" / name
    described = read_bundle(server / SERVER_FILE)
    _check_names([name], taken=list(enrolled(server)))
    if bundle.exists() and any(path.is_file() for path in bundle.rglob("*")):
        raise UserError(f"{bundle} exists already. Move it away first.")
    if public_key:
        known = [*enrolled(server).values(), *server.glob("revoked/*.pub")]
        if read_public_key(public_key) in map(read_public_key, known):
            raise UserError(f"The key in {public_key} is, or was, in use here. Each site needs a new key of its own.")
    _make_private(bundle)
    shutil.copy(server / "ca.crt", bundle)
    values = {"site": name, "address": described["address"], "strict": str(described["strict"]).lower()}
    stamp = tomli_w.dumps(SITE_BUNDLE.stamped({})).strip()
    _copy_template("site.toml", bundle / SITE_FILE, stamp=stamp, **values)
    _copy_template("site.yaml", bundle / "compose.yaml")
    _copy_template("site.gpu.yaml", bundle / "compose.gpu.yaml")
    if (server / BACKBONES).is_dir():
        shutil.copytree(server / BACKBONES, bundle / BACKBONES, dirs_exist_ok=True)
    key = public_key.read_bytes() if public_key else new_site_key(bundle / "site.key")
    (server / "sites" / f"{name}.pub").write_bytes(key)
    _introduce(folder, name)
    return bundle


def _introduce(folder: Path, newcomer: str) -> None:
    """Give the new site the others' public keys, and its own to those of their bundles that are at hand."""
    keys = enrolled(folder / "server")
    (folder / "sites" / newcomer / PEERS).mkdir(exist_ok=True)
    for name in keys.keys() - {newcomer}:
        shutil.copyfile(keys[name], folder / "sites" / newcomer / PEERS / f"{name}.pub")
        if (bundle := folder / "sites" / name).is_dir():
            (bundle / PEERS).mkdir(exist_ok=True)
            shutil.copyfile(keys[newcomer], bundle / PEERS / f"{newcomer}.pub")


def revoke(folder: Path, name: str) -> None:
    """`folder` is the deployment's, or the server's bundle on its own machine."""
    server = folder if (folder / SERVER_FILE).exists() else folder / "server"
    if name not in (keys := enrolled(server)):
        raise UserError(f"There is no site '{name}'. {suggest(name, keys)}")
    revoked = server / "revoked"
    revoked.mkdir(exist_ok=True)
    keys[name].rename(revoked / f"{name}.{len(list(revoked.iterdir())) + 1}.pub")


def enrolled(server: Path) -> dict[str, Path]:
    """Each site's public key. A revoked key stays out even if a copy of the bundle has brought it back."""
    if not (server / "sites").is_dir():
        raise UserError(f"{server} is not a server's bundle: it has no folder 'sites'.")
    revoked = {path.read_bytes() for path in server.glob("revoked/*.pub")}
    return {path.stem: path for path in sorted(server.glob("sites/[!.]*.pub")) if path.read_bytes() not in revoked}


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


def _copy_template(name: str, destination: Path, port: int = PORT, **values: object) -> None:
    text = (_TEMPLATES / name).read_text().replace(str(PORT), str(port))
    destination.write_text(text.format(**values) if values else text)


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
