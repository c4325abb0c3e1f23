"""Bringing a client's stored images to its device: kept there if they fit, and otherwise read a batch ahead."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from fedshift.common.training.devices import to_device

Read = Callable[[Tensor], Tensor]  # from places in a shard to what is stored for them, on the CPU

_SHARE = 0.1  # of a GPU's memory, for each of the workers that may share it
_CHUNK = 256


class Feed:
    """Reads each batch when it is asked for, which is best on a CPU."""

    def __init__(self, read: Read, device: torch.device) -> None:
        self._read, self._device = read, device

    def __call__(self, index: Tensor) -> Tensor:
        return to_device(self._read(index), self._device)

    def ahead(self, index: Tensor) -> None:
        """A hint that `index` will be asked for next."""


class Resident(Feed):
    def __init__(self, read: Read, device: torch.device, count: int) -> None:
        super().__init__(read, device)
        first = read(torch.arange(1))
        self.stored = first.new_empty((count, *first.shape[1:]), device=device)
        for index in torch.arange(count).split(_CHUNK):
            self.stored[int(index[0]) : int(index[-1]) + 1] = super().__call__(index)

    def __call__(self, index: Tensor) -> Tensor:
        return self.stored[to_device(index, self._device)]


class Prefetching(Feed):
    """Only reading happens in the other thread. Every random draw stays in this one, and so in its order."""

    def __init__(self, read: Read, device: torch.device, reader: ThreadPoolExecutor) -> None:
        super().__init__(read, device)
        self._reader = reader
        self._next: tuple[Tensor, Future[Tensor]] | None = None

    def __call__(self, index: Tensor) -> Tensor:
        if self._next is not None and torch.equal(self._next[0], index):
            return to_device(self._next[1].result(), self._device)
        return to_device(self._reader.submit(self._read, index).result(), self._device)

    def ahead(self, index: Tensor) -> None:
        self._next = index, self._reader.submit(self._read, index)


class Feeds:
    """A worker's feeds. The shards that it used last stay on the device, up to `budget` bytes; None reads directly."""

    def __init__(self, device: torch.device, budget: int | None) -> None:
        self._device, self._budget = device, budget
        self._resident: OrderedDict[Hashable, Resident] = OrderedDict()
        self._reader = ThreadPoolExecutor(1)

    @classmethod
    def on(cls, device: torch.device) -> "Feeds":
        is_cuda = device.type == "cuda"
        return cls(device, int(_SHARE * torch.cuda.get_device_properties(device).total_memory) if is_cuda else None)

    def feed(self, key: Hashable, read: Read, count: int) -> Feed:
        if self._budget is None:
            return Feed(read, self._device)
        if key not in self._resident:
            if (size := count * read(torch.arange(1)).nbytes) > self._budget:
                return Prefetching(read, self._device, self._reader)
            while size + sum(feed.stored.nbytes for feed in self._resident.values()) > self._budget:
                self._resident.popitem(last=False)
            self._resident[key] = Resident(read, self._device, count)
        self._resident.move_to_end(key)
        return self._resident[key]
