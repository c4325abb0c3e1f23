"""A site's bundle, read and checked."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from fedshift.client_app.privacy.approvals import Approvals
from fedshift.client_app.privacy.ledgers import Salt
from fedshift.client_app.privacy.releases import Releases
from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError
from fedshift.common.privacy.keys import public_key_text
from fedshift.common.protocol.site_messages import Heartbeat
from fedshift.common.training.seeds import derive
from fedshift.datasets.partition.site_data import list_site
from fedshift.datasets.patients.personal_names import refuse_personal_names
from fedshift.datasets.reading.dataset import Dataset
from fedshift.deploy.operator.bundles import BACKBONES, SITE_FILE, read_bundle

_NEEDS_A_GPU = "FEDSHIFT_NEEDS_GPU"  # The GPU overlay sets it, so that a container which loses its GPU stops.


@dataclass(frozen=True)
class SiteBundle:
    node: SiteConfig
    server: str  # host:port
    proxy: str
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
        if "code" in settings:
            raise UserError(f"{file} has an unknown key 'code'.")
        if os.environ.get(_NEEDS_A_GPU) and settings.get("device", "auto") == "auto":
            settings["device"] = "cuda"
        node = validate(SiteConfig, settings | paths | {"bundle": str(folder)})
        authority = _read_authority(folder / "ca.crt")
        if not node.keyring.invitation:
            node.keyring.key()  # It is the bundle's own, so it must be there.
        return cls(node, server, proxy, authority)

    def list_images(self) -> Dataset:
        """A site has no --set, so advice is put in the words of its own file."""
        node = self.node
        try:
            dataset = list_site(node.site, node.data, node.domains, node.reading)
            refuse_personal_names(node.site, dataset.labels, node.names)
            return dataset
        except UserError as error:
            raise UserError(
                re.sub(r"--set ([\w-]+)=(\S*[^\s.,])", rf'\1 = "\2" (in {SITE_FILE})', str(error))
            ) from error

    def describe_policy(self) -> list[str]:
        node = self.node
        lines = node.describe()
        if node.strict and node.bundle:
            lines += Approvals(node.bundle).describe()
        if node.max_epsilon:
            spent = Releases(node.private_folder, node, "").spent()
            lines.append(
                f"It has spent ε = {spent:.3g} of its budget of {node.max_epsilon:g}, at δ = {node.max_delta:g}."
            )
        return lines

    def describe_keys(self) -> list[str]:
        """For administrators to compare with each other, by a way that does not pass the operator."""
        keyring = self.node.keyring
        origin = (
            []
            if keyring.invitation
            else ["This site's key lies in its bundle. If the operator made it, ask for an invitation."]
        )
        return [*keyring.describe(), *origin]

    def heartbeat(self) -> Heartbeat:
        """With which it introduces itself, and enrols."""
        node = self.node
        keyring = node.keyring
        more = {"invitation": keyring.invitation}
        if keyring.key_file.exists():
            more["key"] = public_key_text(keyring.key().public_key())
        if node.max_epsilon and (salt := Salt.read(node.private_folder).value):
            more["state"] = str(derive(salt, "state"))
        return Heartbeat.of(node.site).model_copy(update=more)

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
