"""The environment variables of the processes that fedshift starts."""

import os
import sys

from fedshift.common.config.request import Request

PRIVACY_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Keeps Ray on loopback. Otherwise it finds its address through a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# glibc otherwise hands every large tensor back to the kernel, and faults its pages in again on the next step.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# NumPy would start a thread for each core in every worker. PyTorch's threads follow the setting.
FOR_WORKERS = ALLOCATOR | {"OMP_NUM_THREADS": "1"}
FOR_A_CLUSTERS_WORKERS = ALLOCATOR | {key: value for key, value in PRIVACY_SWITCHES.items() if "RAY_" not in key}
# Fresh memory for a large message then costs one fault in 2 MB, and not five hundred.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# The server's memory should follow what it holds instead, so it gives each reply back, and has Ray do so at once.
# It keeps just enough free memory that a small model's replies need no fresh pages.
_SERVERS_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**25), "MALLOC_MMAP_THRESHOLD_": str(2**22)}
_FOR_THE_SERVER = HUGE_PAGES | _SERVERS_ALLOCATOR | {"RAY_free_objects_batch_size": "1"}


def environment_for(request: Request) -> dict[str, str]:
    """That of the process which runs a simulation's server."""
    defaults = ALLOCATOR if request.get("engine") == "inline" else _FOR_THE_SERVER
    environment = defaults | {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    environment |= PRIVACY_SWITCHES
    ray_address = str(request.get("ray-address") or "")
    if ray_address and not ray_address.startswith(("127.", "localhost")):
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # Other machines must reach this one.
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # The server and the workers import what we would.
    return environment
