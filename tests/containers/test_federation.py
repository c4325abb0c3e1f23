"""A server and three sites from their own bundles, each site with a few of its own Office-Caltech10 images."""

import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.reading.archives import unpacked
from tests.support.containers import IMAGE, Federation, call, fedshift_in_image
from tests.support.helpers import ROOT, Finished, fedshift, hub_backbone, same, set_flags
from tests.support.rig import wait_for

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("containers")]

# Named as a simulation names its clients, so that both make the same random draws.
SITES = {"client-0000": "amazon", "client-0001": "webcam", "client-0002": "dslr"}
SHORT = {"rounds": 2, "local-epochs": 1, "threads": 1, "precision": "fp32"}
ONE_CLIENT_A_DOMAIN = {"clients": 1, "clients-per-round": 1, "new-clients": 1, "transition": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, real_data):
    """data/<site>/<class>/<image>, and bundles that were made with no options."""
    folder = tmp_path_factory.mktemp("containers")
    (images,) = unpacked(real_data / "office-caltech10.tar.gz").glob("**/amazon")
    for site, domain in SITES.items():
        for source in (images.parent / domain).iterdir():
            (destination := folder / "data" / site / source.name).mkdir(parents=True)
            for path in image_files(source)[:5]:
                shutil.copy(path, destination)
    hub_backbone("dinov2-small")
    assert (
        fedshift("deploy", "init", folder / "federation", "--host", "server", "--sites", ",".join(SITES)).returncode
        == 0
    )
    for file in folder.glob("federation/sites/*/site.toml"):
        file.write_text(file.read_text().replace("# threads = 4", "threads = 1"))
    return folder


@pytest.fixture(scope="module")
def federation(folder):
    with Federation(folder / "federation", {name: folder / "data" / name for name in SITES}) as federation:
        federation.up()
        yield federation


def simulated(folder, name, *words):
    """It has no network, so it takes the default backbone from a bundle."""
    backbone = "backbone=./federation/server/backbones/facebook--dinov2-small"
    fedshift_in_image(folder, "run", "--data", "data", "--engine", "inline", "--out", name, "--set", backbone, *words)
    return Finished(folder / name)


def test_reffil_names_what_is_not_masked_and_gives_the_simulations_weights(federation, folder, tmp_path):
    words = ["--method", "reffil", *set_flags(SHORT | ONE_CLIENT_A_DOMAIN)]
    assert "Not masked: 'lpg'" in federation.run("--out", "reffil", *words)
    deployed, expected = Finished(federation.fetch("reffil", tmp_path / "run")), simulated(folder, "reffil", *words)
    assert same(expected.weights, deployed.weights)
    assert deployed.results["steps"] == expected.results["steps"]


def test_plain_fedridge_is_masked_and_gives_the_simulations_weights(federation, folder, tmp_path):
    federation.run("--out", "fedridge", "--method", "fedridge")
    deployed = Finished(federation.fetch("fedridge", tmp_path / "run"))
    assert same(
        simulated(folder, "fedridge", "--method", "fedridge", "--scenario", "cross-silo").weights, deployed.weights
    )
    assert (deployed.results["privacy"]["secure_aggregation"], deployed.results["privacy"]["unmasked"]) == (True, {})
    assert list(deployed.results["evaluation"]["per_site"]) == list(SITES)


def test_no_file_on_the_operators_side_holds_a_sites_private_key(federation):
    search = "grep -rl 'OPENSSH PRIVATE KEY' /bundle /state || true"
    assert not federation.server.compose("exec", "server", "sh", "-c", search)
    for site in federation.sites.values():
        assert site.compose("exec", "site", "sh", "-c", search).startswith("/state/privacy/")


def test_fdac_on_a_bundled_backbone_outlives_faults_and_gives_the_simulations_weights(federation, folder, tmp_path):
    """The target keeps its optimiser's momentum between rounds, so the weights also show that its state lasted."""
    target = federation.sites["client-0002"]
    settings = SHORT | {"rounds": 8, "image-size": 56, "trainable-blocks": 1, "quorum": 1}
    words = ["--method", "fdac", "--target", "client-0002", *set_flags(settings)]

    def await_round(after):
        wait_for(lambda: federation.rounds("fdac") > after)

    running = federation.operate("run", "--out", "fdac", *words)
    await_round(0)
    call("docker", "kill", target.container())
    call("docker", "start", target.container())
    await_round(federation.rounds("fdac"))
    federation.disconnect(target)
    time.sleep(5)
    federation.reconnect(target)
    await_round(federation.rounds("fdac"))
    call("docker", "kill", federation.server.container())
    printed = running.communicate()[0]
    assert running.returncode, printed
    assert "round 8/8  " not in printed, printed

    for project in federation.projects:
        project.compose("down")
    federation.up()
    assert "resuming after round" in federation.run("--resume", "--out", "fdac")
    backbone = "backbone=federation/server/backbones/facebook--dinov2-small"
    expected = simulated(folder, "fdac", *words, "--set", backbone)
    assert same(expected.weights, Finished(federation.fetch("fdac", tmp_path / "run")).weights)
    assert len(target.compose("exec", "site", "sh", "-c", "cat runs/fdac-*/predictions.csv").splitlines()) == 51
    assert not federation.server.compose("exec", "server", "find", "/state", "-name", "*.jpg", "-o", "-name", "*.u8")


def test_a_strict_site_refuses_what_its_policy_forbids_and_says_why(federation, folder, tmp_path):
    """It comes last of the runs, since it leaves the sites with a policy."""

    def refusal(sites, *words):
        """Each site that takes part starts a worker, so only as many do as must."""
        process = federation.operate("run", "--scenario", "cross-silo", "--sites", ",".join(sites), *words)
        printed = process.communicate()[0]
        assert process.returncode == 2, printed
        return printed

    one = list(SITES)[:1]
    method = Path(shutil.copy(ROOT / "examples/fedprox.py", federation.folder / "server"))
    assert "has not approved 'fedprox.py'" in refusal(one, "--method", "/bundle/fedprox.py:FedProx")
    shutil.copy(method, federation.sites[one[0]].folder)
    federation.sites[one[0]].compose("exec", "site", "fedshift", "deploy", "approve", "/bundle", "/bundle/fedprox.py")
    assert "Approved: fedprox.py:FedProx" in check(federation.sites[one[0]])

    federation.add_policy("secure-aggregation = true\nmax-epsilon = 1\nnoise-sharers = 3\n", list(SITES))
    assert "requires secure aggregation" in refusal(one, "--method", "fedridge")
    private = ["--method", "fedridge", *set_flags({"secure-aggregation": True, "epsilon": 1})]
    assert "ε = 1 and δ = 1e-05" in federation.run("--scenario", "cross-silo", *private)
    assert "would pass its privacy budget: it has spent ε = 1 of 1" in refusal(SITES, *private)


def check(project, *options):
    words = ["fedshift", "deploy", "check", "/bundle", "--data", "/data"]
    return project.start("run", "--rm", *options, "site", *words).communicate()[0]


def test_a_parquet_file_or_a_manifest_can_be_a_sites_data(federation, folder):
    images = image_files(data := folder / "data/client-0001")
    columns = {"image": [path.read_bytes() for path in images], "label": [path.parent.name for path in images]}
    pq.write_table(pa.table(columns), folder / "images.parquet")
    assert "All 50 images can be read" in check(federation.site("client-0001", folder / "images.parquet"))

    data = shutil.copytree(data, folder / "listed")
    rows = [f"{path.parent.name}/{path.name},{path.parent.name},ward" for path in images[:30]]
    (data / "labels.csv").write_text("\n".join(["path,label,domain", *rows]))
    assert "manifest =" in check(federation.site("client-0001", data / "labels.csv"))
    settings = federation.folder / "sites/client-0001/site.toml"
    original = settings.read_text()
    settings.write_text(f'{original}manifest = "labels.csv"\n')
    printed = check(federation.site("client-0001", data))
    settings.write_text(original)
    assert "All 30 images can be read" in printed
    assert "The site is ready" in printed


def test_a_site_reaches_the_server_through_a_proxy(federation):
    script = ["--volume", f"{ROOT / 'tests/support/proxy.py'}:/proxy.py:ro", IMAGE, "python3", "/proxy.py"]
    network = ["--network", federation.network, "--network-alias", "proxy"]
    proxy = call("docker", "run", "--detach", *network, *script, "server:8443", "3128").strip()
    try:
        printed = check(federation.sites["client-0000"], "--env", "https_proxy=http://user:secret@proxy:3128")
    finally:
        call("docker", "rm", "--force", proxy)
    assert "server:8443 answers, reached through the proxy proxy:3128" in printed
    assert "secret" not in printed


def test_a_cpu_quota_limits_the_workers_and_a_missing_compiler_is_no_fault():
    confined = ["--rm", "--network", "none", "--cpus", "1", "--read-only", "--tmpfs", "/tmp", "--tmpfs", "/state"]
    words = ["--method", "finetune", "--domains", "plain", "--set", "rounds=1", "--set", "compile=true"]
    printed = call("docker", "run", *confined, IMAGE, "sh", "-c", 'fedshift run "$@" 2>&1', "-", *words)
    assert "1 worker(s)" in printed
    assert "without compile=true" in printed
    assert "Last" in printed
