"""Tensors that claim to be on a GPU, and the rules that a GPU would hold them to."""

import traceback
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
waits = Counter()  # by "<cause> at <file>:<line>"

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}
_READ_BY_THE_HOST = {
    *(aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal),
    aten._linalg_check_errors,
}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, on_host):
        layout = {} if on_host.is_sparse else {"strides": on_host.stride(), "storage_offset": on_host.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, on_host.shape, dtype=on_host.dtype, device=CUDA, **layout)
        self.on_host = on_host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def __repr__(self):
        return f"OnCard({self.on_host!r})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        if getattr(self, "_is_param", False):
            twin._is_param = True
        return memo.setdefault(id(self), twin)

    def coalesce(self):
        return OnGpu(self.on_host.coalesce())

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()


class Factories(TorchDispatchMode):
    """Sees the calls that make a tensor on the GPU out of none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class Shortcuts(TorchFunctionMode):
    """The few calls that ask the driver before they reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or CPU).type == "cuda":
            return func(*args, **kwargs | {"device": CPU}).to(CUDA)
        if not (args and _on_gpu(args[0])):
            return func(*args, **kwargs)
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(CUDA)
        if func in (torch.sparse_coo_tensor, torch.sparse.mm):
            return OnGpu(func(args[0].on_host, args[1].on_host, *args[2:], **kwargs))
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            return func(args[0], args[1], torch.tensor(args[2], dtype=args[0].dtype))
        if func is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return func(args[0], torch.tensor(args[1]))
        if func is torch.nn.functional.scaled_dot_product_attention:
            dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else args[0].dtype
            return aten._scaled_dot_product_flash_attention_for_cpu(*(part.to(dtype) for part in args[:3]))[0]
        return func(*args, **kwargs)


def _on_gpu(value):
    return isinstance(value, OnGpu)


def _run(func, args, kwargs):
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    from_gpu, asked = any(map(_on_gpu, tensors)), kwargs.get("device")
    to_gpu = from_gpu if asked is None else torch.device(asked).type == "cuda"
    if not (from_gpu or to_gpu):
        return func(*args, **kwargs)
    _apply_rules(func, args, kwargs, tensors, to_gpu)

    host_kwargs = kwargs | {"device": CPU} if asked else kwargs
    host_args, host_kwargs = tree_map(lambda value: value.on_host if _on_gpu(value) else value, (args, host_kwargs))
    result = func(*host_args, **host_kwargs)
    if _returns_its_first_argument(func, kwargs):
        return args[0]
    if not to_gpu:
        return result
    result = tree_map(lambda value: OnGpu(value) if isinstance(value, torch.Tensor) else value, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if from_gpu else result


def _returns_its_first_argument(func, kwargs):
    schema = func._schema
    in_place = schema.is_mutable and schema.returns and schema.returns[0].alias_info and "out" not in kwargs
    return in_place and torch.Tag.inplace_view not in func.tags


def _apply_rules(func, args, kwargs, tensors, to_gpu):
    operation = func.overloadpacket
    on_host = [tensor for tensor in tensors if not _on_gpu(tensor) and tensor.ndim]
    writes_to_host = func._schema.is_mutable and tensors and not _on_gpu(tensors[0])
    if operation is aten._to_copy:
        _note_copy(_on_gpu(args[0]), to_gpu, kwargs.get("non_blocking"))
    elif operation is aten.copy_:
        _note_copy(_on_gpu(args[1]), _on_gpu(args[0]), any(args[2:]))
    elif operation in _INDEXING:
        _check_indexing(*args[:3])
    elif any(map(_on_gpu, tensors)) and (on_host or writes_to_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {func}")
    elif operation in _READ_BY_THE_HOST:
        _wait(operation.__name__)
    if operation is aten.bmm and args[0].shape[2] == 1:
        raise RuntimeError("PyTorch gives an outer product to Triton, which needs a compiler that the image lacks")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if operation in _PRODUCTS and not tensors[-1].is_floating_point():
        raise RuntimeError(f"{func} is not implemented for {tensors[-1].dtype} on CUDA")


def _note_copy(from_gpu, to_gpu, non_blocking):
    if from_gpu != to_gpu and not non_blocking:
        _wait("copy to the GPU" if to_gpu else "copy to the host")


def _check_indexing(tensor, indices, values=None):
    indices = [index for index in indices if index is not None]
    if not _on_gpu(tensor) and any(map(_on_gpu, indices)):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if values is not None and values.ndim and _on_gpu(values) != _on_gpu(tensor):
        raise RuntimeError("Expected all tensors to be on the same device in index_put")
    if not all(map(_on_gpu, indices)):
        _wait("CPU index")
    elif any(index.dtype == torch.bool for index in indices):
        _wait("boolean index")


def _wait(cause):
    """Count it against the innermost line that belongs neither to a library nor to this GPU."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file != __file__ and "/lib/python" not in file:
            waits[f"{cause} at {file}:{line}"] += 1
            return
