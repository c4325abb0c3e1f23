"""A site's bundle, read and checked."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.client_app.node import Node
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError
from fedshift.datasets.site_data import list_site
from fedshift.datasets.sources import Dataset
from fedshift.deploy.bundles import BACKBONES, SITE_FILE, read_bundle
from fedshift.deploy.keys import read_private_key


@dataclass(frozen=True)
class SiteBundle:
    node: Node
    server: str  # host:port
    proxy: str
    key: ec.EllipticCurvePrivateKey
    authority: bytes  # the certificate of the federation's CA

    @classmethod
    def read(cls, folder: Path, data: Path, state: Path) -> "SiteBundle":
        file = folder / SITE_FILE
        settings = read_bundle(file)
        server, proxy, manifest = (settings.pop(key, "") for key in ("server", "proxy", "manifest"))
        if not (isinstance(server, str) and re.fullmatch(r"([\w.-]+|\[[\w:.]+\]):\d{1,5}", server)):
            raise UserError(f'{file} must give the server, as in server = "host:8443".')
        if not isinstance(proxy, str) or (proxy and not proxy.startswith(("http://", "https://"))):
            raise UserError(f'In {file}, the proxy must be a URL, as in proxy = "http://proxy.example.org:3128".')
        if not isinstance(manifest, str):
            raise UserError(f'In {file}, the manifest must be a file in the data, as in manifest = "labels.csv".')
        paths = {"data": str(data / manifest), "state": str(state), "backbones": str(folder / BACKBONES)}
        node = validate(Node, settings | paths)
        return cls(node, server, proxy, read_private_key(folder / "site.key"), _read_authority(folder / "ca.crt"))

    def list_images(self) -> Dataset:
        """A site has no --set, so advice is put in the words of its own file."""
        node = self.node
        try:
            return list_site(node.site, node.data, node.domains, node.reading)
        except UserError as error:
            raise UserError(
                re.sub(r"--set ([\w-]+)=(\S*[^\s.,])", rf'\1 = "\2" (in {SITE_FILE})', str(error))
            ) from error

    def use_proxy(self) -> None:
        """Without a proxy of its own, a site follows https_proxy."""
        if self.proxy:
            os.environ.update(https_proxy=self.proxy, HTTPS_PROXY=self.proxy)


def _read_authority(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        x509.load_pem_x509_certificate(content)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or is not a certificate. Copy the bundle again. ({error})") from error
    return content
