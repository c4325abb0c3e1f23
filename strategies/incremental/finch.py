"""FINCH clustering.

Sarfraz, Sharma and Stiefelhagen, "Efficient Parameter-free Clustering Using First Neighbor Relations", CVPR 2019.
"""

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F


def first_neighbour_clusters(points: Tensor) -> Tensor:
    """Link each point to its nearest other by cosine, the lowest index on a tie, and number the components."""
    unit = F.normalize(points.double(), dim=1)
    nearest = (unit @ unit.T).fill_diagonal_(-torch.inf).argmax(1)
    count = len(points)
    links = coo_array(([1] * count, (range(count), nearest.tolist())), shape=(count, count))
    return torch.from_numpy(connected_components(links, directed=False)[1]).long()


def cluster_means(points: Tensor, clusters: Tensor) -> Tensor:
    return torch.stack([points[clusters == cluster].mean(0) for cluster in clusters.unique()])


def finch(points: Tensor) -> list[Tensor]:
    """Partitions from fine to coarse. After the first, one that would join everything is left out."""
    partitions = [first_neighbour_clusters(points)]
    while (merged := first_neighbour_clusters(cluster_means(points, partitions[-1]))).max() > 0:
        partitions.append(merged[partitions[-1]])
    return partitions
