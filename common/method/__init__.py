"""Everything that a method is written against. The built-in methods import nothing else of ours.

May import: common.
"""

from fedshift.common.config.options import Before, Limit, MethodOptions
from fedshift.common.errors import UserError
from fedshift.common.heads.gaussian import ABSENT, Head, gaussian_head
from fedshift.common.heads.start import Start
from fedshift.common.heads.tuning import ridge_for, tune
from fedshift.common.method.client import AdaptationClient, Client
from fedshift.common.method.context import Setup, Turn
from fedshift.common.method.definition import AdaptationMethod, IncrementalMethod, Method
from fedshift.common.method.private import PrivateDescent, clipped_gradients, gradient_sum
from fedshift.common.method.server import AdaptationServer, Server, flower_server
from fedshift.common.method.traffic import MEAN_WEIGHTS, OWN_WEIGHTS, Replies, Sent, Stage, Update
from fedshift.common.method.weights import average, frozen_copy, select
from fedshift.common.models.paired import Layout, PairedTrunk
from fedshift.common.models.trunk import Trunk
from fedshift.common.networks.cosine_net import CosineNet
from fedshift.common.networks.linear_net import LinearNet
from fedshift.common.networks.token_net import TokenNet
from fedshift.common.protocol.records import CLASS_SUMS, Tensors
from fedshift.common.training.devices import mixed_precision, to_device
from fedshift.common.training.images import Batch, Images
from fedshift.common.training.neighbours import agreement, nearest
from fedshift.common.training.pixels import random_crop
from fedshift.common.training.statistics import Statistics, folds_in, on_grid, stacked, total

__all__ = [
    "ABSENT",
    "CLASS_SUMS",
    "MEAN_WEIGHTS",
    "OWN_WEIGHTS",
    "AdaptationClient",
    "AdaptationMethod",
    "AdaptationServer",
    "Batch",
    "Before",
    "Client",
    "CosineNet",
    "Head",
    "Images",
    "IncrementalMethod",
    "Layout",
    "Limit",
    "LinearNet",
    "Method",
    "MethodOptions",
    "PairedTrunk",
    "PrivateDescent",
    "Replies",
    "Sent",
    "Server",
    "Setup",
    "Stage",
    "Start",
    "Statistics",
    "Tensors",
    "TokenNet",
    "Trunk",
    "Turn",
    "Update",
    "UserError",
    "agreement",
    "average",
    "clipped_gradients",
    "flower_server",
    "folds_in",
    "frozen_copy",
    "gaussian_head",
    "gradient_sum",
    "mixed_precision",
    "nearest",
    "on_grid",
    "random_crop",
    "ridge_for",
    "select",
    "stacked",
    "to_device",
    "total",
    "tune",
]
