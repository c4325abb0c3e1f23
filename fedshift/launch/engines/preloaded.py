"""Imported by the process that workers are copied from, and by no other."""

from fedshift.launch.engines.forking import import_for_good

# Every optimiser imports PyTorch's compiler, which takes seconds.
import_for_good("fedshift.launch.engines.processes", "torch._dynamo")
