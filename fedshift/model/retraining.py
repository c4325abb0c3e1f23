"""The command that trains a run again without one site or domain."""

import json
import shlex
from pathlib import Path

from fedshift.common.config.settings import Settings
from fedshift.common.names import match_domain
from fedshift.common.protocol.enrolment import Enrolment
from fedshift.common.storage.run_folder import RunFolder


def retraining(source: RunFolder, settings: Settings, name: str, out: Path) -> str:
    """The end of a sentence that says that the model must be retrained without `name`."""
    if name == settings.target:
        return ". It is the target, so train the other sites with --scenario cross-silo, or name another --target."
    if settings.init_from and name in _names_behind(RunFolder(Path(settings.init_from)), settings.earlier_domains):
        first = shlex.join(["fedshift", "withdraw", settings.init_from, "--domain", name, "--out", "EARLIER"])
        return f". This run continues one that learnt from it, so begin there, and go on with --init-from:\n  {first}"
    domains = [domain for domain in _domains_without(source, settings, name) if domain not in settings.earlier_domains]
    if not domains:
        return f". The run that this one continues is that model: {settings.init_from}"
    words = ["fedshift", "deploy", "run"] if settings.deployed else ["fedshift", "run"]
    words += [str(source.config), *_choosing(domains)]
    if name in settings.sites:
        words += ["--sites", ",".join(site for site in settings.sites if site != name)]
    spent = "\nThat spends the privacy budget again." if settings.epsilon else ""
    return f":\n  {shlex.join([*words, '--out', str(out)])}{spent}"


def _choosing(domains: list[str]) -> list[str]:
    if any("," in domain for domain in domains):
        return ["--set", f"domains={json.dumps(domains, ensure_ascii=False)}"]
    return ["--domains", ",".join(domains)]


def _holdings(folder: RunFolder) -> dict[str, list[str]]:
    """Each real site's domains. In adaptation, the site is itself a domain."""
    if not folder.enrolment.exists():
        return {}
    reports = Enrolment.read(folder.enrolment).reports
    return {site: [site, *report.domains] for site, report in reports.items()}


def _names_behind(earlier: RunFolder, domains: tuple[str, ...]) -> set[str]:
    return {*domains, *_holdings(earlier)}


def _domains_without(source: RunFolder, settings: Settings, name: str) -> list[str]:
    """A site's domains go with it, unless another site has them too."""
    if name not in settings.sites:
        return [domain for domain in settings.domains if domain != name]
    others = [domain for site, domains in _holdings(source).items() if site != name for domain in domains]
    return [domain for domain in settings.domains if match_domain(domain, others)]
