"""What starts a site's ClientApp processes, in the place of Flower's SuperExec.

Flower gives every message a new process, which then spends seconds importing PyTorch. This one imports it once, and
forks for each message. So a message still has a process of its own, and leaves nothing behind in memory or on the card.
"""

import importlib
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import run_clientapp

_SLOW_IMPORTS = ("fedshift.client_app.app", "torch._dynamo", "timm")  # An optimiser imports the second.
_POLL = 0.2  # seconds


def serve_messages(address: str, supernode: int) -> None:
    """Answer the messages of the SuperNode, our parent, for as long as it lives.

    None waits for another: if the server crashed while sending one, its process waits over an hour for the rest.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Any other look for a card would make CUDA unusable in a fork.
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    client = RuntimeHttpClient.from_server_address(
        server_address=address, insecure=True, root_certificates=None, interceptors=[]
    )
    while os.getppid() == supernode:
        multiprocessing.active_children()  # reaps those that have ended
        token = ""
        with suppress(httpx.TransportError):  # The SuperNode is starting, or has just ended.
            token = client.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])).token
        if not token:
            time.sleep(_POLL)
            continue
        options = {"insecure": True, "parent_pid": supernode, "runtime_dependency_install": False}
        multiprocessing.get_context("fork").Process(target=run_clientapp, args=(address, token), kwargs=options).start()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parent = int(sys.argv[2])
    try:
        serve_messages(sys.argv[1], parent)
    finally:
        if os.getppid() == parent:  # It would seem online, and never answer.
            os.kill(parent, signal.SIGTERM)
