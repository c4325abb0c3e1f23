"""Starting Ray on this machine, or joining a cluster of the user's."""

import logging
import os
from pathlib import Path

import ray

from fedshift.common.errors import RunError


def start_private(scratch: Path, cpus: int, gpus: int, variables: dict[str, str]) -> None:
    """Workers get the environment `variables`."""
    # Ray asks cloud metadata servers about the machine unless this file is in its home folder. So its daemons
    # get a home of their own, while the workers keep the user's, where the caches are.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ["HOME"] = str(scratch)
    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": variables | {"HOME": home}},
            _temp_dir=str(scratch),
        )
    finally:
        os.environ["HOME"] = home


def connect(address: str | None, variables: dict[str, str]) -> list[dict[str, float]]:
    """Return the resources of each living node. Workers get the environment `variables`."""
    try:
        ray.init(address=address, logging_level=logging.ERROR, runtime_env={"env_vars": variables})
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
