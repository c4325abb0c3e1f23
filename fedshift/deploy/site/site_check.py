"""What `fedshift deploy check` finds out about a site before its first run. It changes nothing."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from cryptography import x509

from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.errors import RunError, UserError
from fedshift.common.machine import memory
from fedshift.common.protocol.site_messages import Heartbeat, Software
from fedshift.common.training.devices import describe_device, device_warning, pick_device
from fedshift.datasets.images.decode import decode_each, name_unreadable
from fedshift.datasets.partition.site_data import describe_site
from fedshift.deploy.server import status_server
from fedshift.deploy.site.site_bundle import SiteBundle
from fedshift.deploy.site.status_client import SET_THE_CLOCK, Answer, CertificateError, StatusClient

# A decoded image of 256 px, and a small transformer's output for it at half precision.
_BYTES_PER_IMAGE = 3 * 256**2 + 2 * 257 * 384
_BYTES_FOR_MODELS = 2 * 10**9
_LEAST_MEMORY = 2 * 10**9


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "problem", "unknown"]
    topic: str
    text: str


def check_site(folder: Path, data: Path, state: Path) -> Iterator[Finding]:
    """The slow look at every image comes last."""
    bundle = SiteBundle.read(folder, data, state)
    bundle.use_proxy()
    node = bundle.node
    yield Finding("ok", "bundle", f"It is that of the site {node.site}, whose role is '{node.role}'.")
    yield Finding("ok" if node.strict else "warning", "policy", "\n".join(bundle.describe_policy()))
    if keys := bundle.describe_keys():
        yield Finding("ok", "peers", "\n".join(["Compare these keys with the other sites' administrators:", *keys]))
    yield from _server(bundle)
    yield _device(node)
    try:
        dataset = bundle.list_images()
    except UserError as error:
        yield _disk(state, 0)
        yield Finding("problem", "data", str(error))
        return
    paths = [item.path for items in dataset.domains.values() for item in items]
    yield _disk(state, len(paths))
    is_doubtful = dataset.notes or dataset.account([]).lost
    yield Finding("warning" if is_doubtful else "ok", "names", "\n".join(describe_site(dataset)))
    yield _images(node, paths)


def _server(bundle: SiteBundle) -> Iterator[Finding]:
    """It enrols no key."""
    client = StatusClient(bundle)
    keyring = bundle.node.keyring
    asking = Heartbeat.of(bundle.node.site).model_copy(
        update={"invitation": "" if keyring.key_file.exists() else keyring.invitation}
    )
    try:
        answer = client.tell(asking)
    except RunError as error:
        if isinstance(error, CertificateError):
            yield Finding("ok", "server", f"Something answers at {bundle.server}, reached {client.way()}.")
            yield Finding("problem", "certificate", str(error))
        else:
            yield Finding("problem", "server", str(error))
            yield Finding("unknown", "certificate", "It can be checked once the server answers.")
        yield Finding("unknown", "clock", "It can be compared once the server answers.")
        return
    ends = x509.load_pem_x509_certificate(bundle.authority).not_valid_after_utc
    yield Finding("ok", "server", f"{bundle.server} answers, reached {client.way()}.")
    yield Finding("ok", "certificate", f"The server's is signed by this federation, and lasts until {ends:%Y-%m-%d}.")
    yield _clock(answer)
    yield from _welcome(answer)


def _clock(answer: Answer) -> Finding:
    if problem := answer.clock_problem():
        return Finding("problem", "clock", problem)
    if abs(answer.clock_ahead) >= 2:
        return Finding("warning", "clock", f"{answer.describe_clock()}, which is still accepted. {SET_THE_CLOCK}")
    return Finding("ok", "clock", "It agrees with the server's.")


def _welcome(answer: Answer) -> Iterator[Finding]:
    if answer.status == status_server.INVITATION_USED:
        yield Finding(
            "unknown", "key", "The site has enrolled one. To check it, give the site's own folder to --state."
        )
    elif problem := answer.key_problem():
        yield Finding("problem", "key", problem)
    elif answer.status == status_server.INVITED:
        yield Finding("ok", "key", "The server knows its invitation. The site makes its key when it first starts.")
    else:
        yield Finding("ok", "key", "The server knows it.")
    if answer.welcome is None:
        return
    ours = Software.own().version
    theirs = answer.welcome.version
    if problem := answer.version_problem():
        yield Finding("problem", "version", problem)
    elif ours != theirs:
        yield Finding("warning", "version", f"This is fedshift {ours} and the server runs {theirs}. Use one on both.")
    else:
        yield Finding("ok", "version", f"Both run fedshift {ours}.")


def _device(node: SiteConfig) -> Finding:
    try:
        device = pick_device(node.device)
        torch.nn.Conv2d(3, 8, 3, device=device)(torch.ones(2, 3, 8, 8, device=device)).sum().backward()
    except UserError as error:
        return Finding("problem", "device", f"{error} A container needs compose.gpu.yaml to see a GPU.")
    except RuntimeError as error:
        return Finding("problem", "device", f'A trial step failed: {error}\nTo do without a GPU, set device = "cpu".')
    if warning := device_warning(node.device):
        return Finding("warning", "device", warning)
    if memory() < _LEAST_MEMORY:
        return Finding("warning", "device", f"Only {_size(memory())} of memory is free. Allow {_size(_LEAST_MEMORY)}.")
    found = f"{describe_device(device)}, with {node.threads} thread(s) and {_size(memory())} of free memory."
    unseen = device.type == "cpu" and node.device == "auto"
    return Finding(
        "ok", "device", f"{found} No GPU is visible; a container needs compose.gpu.yaml." if unseen else found
    )


def _disk(state: Path, images: int) -> Finding:
    existing = next(folder for folder in (state, *state.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("problem", "disk", f"Cannot write to {existing}. Give --state a folder that this user owns.")
    free = shutil.disk_usage(existing).free
    needed = _BYTES_FOR_MODELS + images * _BYTES_PER_IMAGE
    text = f"{_size(free)} is free for {state}. A run at 224 px needs about {_size(needed)}."
    if free < needed:
        return Finding("problem" if free < _BYTES_FOR_MODELS / 10 else "warning", "disk", f"{text} Make room there.")
    return Finding("ok", "disk", text)


def _images(node: SiteConfig, paths: list[str]) -> Finding:
    decoded = zip(paths, decode_each(paths, 8), strict=True)
    try:
        unreadable = {path: result for path, result in decoded if isinstance(result, str)}
    except UserError as error:
        return Finding("problem", "data", str(error))
    if not unreadable:
        return Finding("ok", "data", f"All {len(paths):,} images can be read.")
    if node.skip_unreadable and len(unreadable) < len(paths):
        return Finding("warning", "data", f"{name_unreadable(unreadable)}\nThey will be left out.")
    advice = "Mend or remove them, or set skip-unreadable = true in site.toml."
    return Finding("problem", "data", f"{name_unreadable(unreadable)}\n{advice}")


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
