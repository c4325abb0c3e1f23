"""A site's calls at the server's status server, and why the server cannot be reached or turns the site away."""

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
from fedshift.common.protocol.site_messages import Heartbeat, Software, Welcome
from fedshift.deploy.server import status_server
from fedshift.deploy.site.site_bundle import SiteBundle

SET_THE_CLOCK = "Set both machines' clocks by NTP, for example with `timedatectl set-ntp true`."
_ANEW = "ask the operator for `fedshift deploy revoke` and `add`"
_WHY_NOT = {
    status_server.UNKNOWN: (
        "The server does not know this site's key under this site's name: the key was revoked, or never enrolled "
        "there, or `site` in site.toml was changed. Ask the operator for `fedshift deploy add`."
    ),
    status_server.INVITATION_USED: (
        "This site's invitation was used for a key that is not in this state folder. Start the site with the state "
        f"folder that it had. If that is lost, or someone else has used the invitation, {_ANEW}."
    ),
    status_server.OTHER_STATE: (
        "This site has had another state folder, which holds what it has spent of its budget. Start it with that "
        f"one. A renamed bundle gets another volume from Compose. If the folder is lost, {_ANEW}."
    ),
}


class UnreachableError(RunError):
    """Trying again may help."""


class CertificateError(RunError):
    """Whatever answers at the server's address cannot prove that it is the server."""


@dataclass(frozen=True)
class Answer:
    status: int
    welcome: Welcome | None  # None if the server does not know the site
    clock_ahead: float  # seconds by which this machine's clock is at least ahead, or if negative behind

    def clock_problem(self) -> str | None:
        if -CLOCK_BEHIND < self.clock_ahead < CLOCK_AHEAD - 1:
            return None
        return f"{self.describe_clock()}, so the server refuses its signed requests. {SET_THE_CLOCK}"

    def describe_clock(self) -> str:
        direction = "ahead of" if self.clock_ahead > 0 else "behind"
        return f"This machine's clock is {abs(self.clock_ahead):.0f} s {direction} the server's"

    def key_problem(self) -> str | None:
        return next((why for status, why in _WHY_NOT.items() if status == self.status), None)

    def version_problem(self) -> str | None:
        return Software.own().conflict_with_server(self.welcome) if self.welcome else None


class StatusClient:
    def __init__(self, bundle: SiteBundle) -> None:
        self._bundle = bundle
        trusted = ssl.create_default_context(cadata=bundle.authority.decode())
        self._client = httpx.Client(verify=trusted, timeout=15)
        keyring = bundle.node.keyring
        self._key = keyring.key() if keyring.key_file.exists() else None

    def tell(self, heartbeat: Heartbeat) -> Answer:
        content = heartbeat.model_dump_json().encode()
        headers = {status_server.SIGNATURE: status_server.sign(content, self._key)} if self._key else {}
        sent = time.time()
        try:
            response = self._client.post(
                f"https://{self._bundle.server}{status_server.ROUTE}", content=content, headers=headers
            )
        except httpx.TransportError as error:
            raise self.explain(error) from error
        if response.status_code not in (status_server.WELCOME, status_server.INVITED, *_WHY_NOT):
            raise UnreachableError(f"The server at {self._bundle.server} is not ready (HTTP {response.status_code}).")
        # The date is cut to whole seconds, and was read at some moment of the call.
        theirs = parsedate_to_datetime(response.headers["Date"]).timestamp()
        ahead = max(sent - (theirs + 1), 0) + min(time.time() - theirs, 0)
        return Answer(
            response.status_code, Welcome.model_validate_json(response.content) if response.content else None, ahead
        )

    def await_message(self, site: str) -> Welcome | None:
        """Return when a message may be waiting at the SuperLink."""
        with suppress(RunError):  # Asking the SuperLink will meet the same trouble.
            if welcome := self.tell(Heartbeat.of(site).model_copy(update={"waits": True})).welcome:
                return welcome
        time.sleep(1)
        return None

    def require_welcome(self) -> Welcome:
        answer = self.tell(self._bundle.heartbeat())
        if problem := answer.clock_problem() or answer.version_problem() or answer.key_problem():
            raise RunError(problem)
        assert answer.welcome
        return answer.welcome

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
