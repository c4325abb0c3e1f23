"""A site's calls at the server's desk, and why the server cannot be reached or turns the site away."""

import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from fedshift.common.errors import RunError
from fedshift.common.flower.fleet import CLOCK_AHEAD, CLOCK_BEHIND
from fedshift.common.sites import Note, Software
from fedshift.deploy import desk
from fedshift.deploy.site_bundle import SiteBundle

SET_THE_CLOCK = "Set both machines' clocks by NTP, for example with `timedatectl set-ntp true`."
UNKNOWN_KEY = (
    "The server does not know this site's key under this site's name: the key was revoked, or never enrolled "
    "there, or `site` in site.toml was changed. Ask the operator for `fedshift deploy add`."
)


class UnreachableError(RunError):
    """Trying again may help."""


class CertificateError(RunError):
    """Whatever answers at the server's address cannot prove that it is the server."""


@dataclass(frozen=True)
class Answer:
    software: Software | None  # the server's; None if it does not know the site's key
    clock_ahead: float  # seconds by which this machine's clock is at least ahead, or if negative behind

    def clock_problem(self) -> str | None:
        if -CLOCK_BEHIND < self.clock_ahead < CLOCK_AHEAD - 1:
            return None
        return f"{self.describe_clock()}, so the server refuses its signed requests. {SET_THE_CLOCK}"

    def describe_clock(self) -> str:
        direction = "ahead of" if self.clock_ahead > 0 else "behind"
        return f"This machine's clock is {abs(self.clock_ahead):.0f} s {direction} the server's"

    def key_problem(self) -> str | None:
        return None if self.software else UNKNOWN_KEY

    def version_problem(self) -> str | None:
        return Software.own().conflict_with_server(self.software) if self.software else None


class Contact:
    def __init__(self, bundle: SiteBundle) -> None:
        self._bundle = bundle
        trusted = ssl.create_default_context(cadata=bundle.authority.decode())
        self._client = httpx.Client(verify=trusted, timeout=15)

    def tell(self, note: Note) -> Answer:
        content = note.model_dump_json().encode()
        headers = {desk.SIGNATURE: desk.sign(content, self._bundle.key)}
        sent = time.time()
        try:
            response = self._client.post(f"https://{self._bundle.server}{desk.ROUTE}", content=content, headers=headers)
        except httpx.TransportError as error:
            raise self.explain(error) from error
        if response.status_code not in (200, 401):
            raise UnreachableError(f"The server at {self._bundle.server} is not ready (HTTP {response.status_code}).")
        # The date is cut to whole seconds, and was read at some moment of the call.
        theirs = parsedate_to_datetime(response.headers["Date"]).timestamp()
        ahead = max(sent - (theirs + 1), 0) + min(time.time() - theirs, 0)
        return Answer(Software.model_validate_json(response.content) if response.is_success else None, ahead)

    def await_message(self, site: str) -> None:
        """Return when a message may be waiting at the SuperLink."""
        with suppress(RunError):  # Asking the SuperLink will meet the same trouble.
            if self.tell(Note.of(site).model_copy(update={"waits": True})).software:
                return
        time.sleep(1)

    def require_welcome(self, note: Note) -> Answer:
        answer = self.tell(note)
        if problem := answer.key_problem() or answer.clock_problem() or answer.version_problem():
            raise RunError(problem)
        return answer

    def way(self) -> str:
        """How the server is reached. A proxy's password is left out."""
        proxies = getproxies()
        proxy = proxies.get("https") or proxies.get("all")
        if not proxy or proxy_bypass(self._bundle.server):
            return "directly"
        address = urlsplit(proxy if "//" in proxy else f"//{proxy}").netloc.rpartition("@")[2]
        return f"through the proxy {address}"

    def explain(self, error: httpx.HTTPError) -> RunError:
        where = f"{self._bundle.server} {self.way()}"
        cause = str(error) or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return CertificateError(
                f"The certificate of {where} is not accepted: {cause}. {_certificate_advice(cause)}"
            )
        if isinstance(error, httpx.ProxyError):
            advice = "Have the proxy allow CONNECT to this host and port; a login goes into the proxy's URL."
        elif self.way() == "directly":
            advice = "Check that the server runs, and that no firewall is in the way. Behind a proxy, set `proxy`."
        else:
            advice = "Check the proxy's address, and that the server runs. To go around the proxy, set no_proxy."
        return UnreachableError(f"Cannot reach {where}: {cause}. {advice}")


def _certificate_advice(cause: str) -> str:
    if "expired" in cause or "not yet valid" in cause:
        return f"This machine's clock says {time.strftime('%Y-%m-%d')}. If that is right, ask for a new bundle."
    if "mismatch" in cause:
        return "`server` in site.toml must be the name that the operator gave to `deploy init --host`."
    return (
        "Either this bundle is another federation's, or a proxy or firewall opens TLS and must leave this host alone."
    )
