"""A GPU that does everything as late as it may, and ruins all memory as early as it may.

Streams run an operation only when something waits for it. A copy reads its source when it runs. New and freed
memory is poisoned. So code that lacks a synchronisation gets wrong values, every time.

"GPU tensors" are host tensors whose memory the simulator owns. It stands in either for unstall's `GpuLink`, or, one
level lower, for ``torch.cuda`` itself.
"""

import contextlib
import functools
import threading
import weakref
from collections import deque

import numpy as np
import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from unstall._transport.device import cuda

POISON = 0xEE
_to, _empty = torch.Tensor.to, torch.empty
_device = torch.Tensor.device.__get__


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.done + len(stream.queued)

    def query(self):
        self.stream.gpu.called()
        return self.stream.done >= self.position

    def synchronize(self):
        with self.stream.gpu.lock:
            while self.stream.done < self.position:
                self.stream.queued.popleft()()
                self.stream.done += 1


class Stream:
    def __init__(self, gpu, device):
        self.gpu, self.device = gpu, device
        self.queued, self.done = deque(), 0
        gpu.streams.append(self)

    def record_event(self):
        self.gpu.called()
        with self.gpu.lock:
            return Event(self)

    def wait_event(self, event):
        self.gpu.called()
        self.queued.append(event.synchronize)

    def synchronize(self):
        self.record_event().synchronize()


class Block:
    def __init__(self, size, stream):
        self.bytes, self.stream, self.users = np.full(size, POISON, np.uint8), stream, set()


class Gpu:
    def __init__(self, count=2):
        self.count, self.lock, self.local = count, threading.RLock(), threading.local()
        self.streams, self.blocks, self.freed = [], {}, deque()
        self.defaults = [Stream(self, torch.device("cuda", index)) for index in range(count)]
        self.threads = set()  # those that have made a call to CUDA
        self.pinned = {}  # sizes by address, of all that was ever pinned
        self.side_copies = self.blocking_copies = 0
        self.copies_until_full = None

    def called(self):
        self.threads.add(threading.current_thread())

    def current_device(self):
        self.called()
        return getattr(self.local, "index", 0)

    def set_device(self, device):
        self.called()
        self.local.index = getattr(device, "index", device)

    @contextlib.contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device)
        yield
        self.set_device(before)

    def current_stream(self, device=None):
        index = self.current_device() if device is None or device.index is None else device.index
        return vars(self.local).get(index) or self.defaults[index]

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device)
        vars(self.local)[stream.device.index] = stream
        try:
            yield
        finally:
            vars(self.local)[stream.device.index] = before

    def pin(self, size):
        self.called()
        memory = torch.from_numpy(np.full(size, POISON, np.uint8))
        self.pinned[memory.data_ptr()] = size
        return memory

    def block_of(self, tensor):
        with torch._C.DisableTorchFunction():
            if tensor.layout is not torch.strided or tensor.is_nested:
                return None
            return self.blocks.get(tensor.untyped_storage().data_ptr())

    def send(self, host, device=None, non_blocking=True):
        """Allocate on the current stream, and queue a copy of `host` there."""
        self.called()
        if self.copies_until_full is not None:
            self.copies_until_full -= 1
            if self.copies_until_full == -1:
                raise torch.OutOfMemoryError("simulated")
        stream, host = self.current_stream(device), host.detach().as_subclass(torch.Tensor)
        block = Block(max(16, host.nbytes), stream)
        self.blocks[block.bytes.ctypes.data] = block
        weakref.finalize(lease := block.bytes[:], self.freed.append, block)
        layout = host.dtype, host.shape, torch.empty_like(host).stride()

        def copy():
            with torch.inference_mode():
                _view(block.bytes, *layout).copy_(host)

        stream.queued.append(copy)
        if non_blocking:
            self.side_copies += host.untyped_storage().data_ptr() in self.pinned and stream not in self.defaults
        else:
            self.blocking_copies += 1
            stream.synchronize()
        return _view(lease, *layout)

    def record_stream(self, tensor, stream):
        self.called()
        self.block_of(tensor).users.add(stream)

    def reuse_freed_memory(self):
        """As torch's allocator: at once on the block's own stream, but after the work of those recorded on it."""
        while self.freed:
            block = self.freed.popleft()
            if not block.users:
                block.stream.queued.append(functools.partial(block.bytes.fill, POISON))
                block.stream.synchronize()

    def read(self, tensor):
        """Queue a kernel that reads the tensor and does not keep it alive. The list gets its values when it runs."""
        block, seen = self.block_of(tensor), []
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        self.current_stream(block.stream.device).queued.append(
            lambda: seen.append(_view(block.bytes, *layout).tolist())
        )
        return seen

    def value(self, tensor):
        """Read it now, as ``tolist`` would."""
        seen = self.read(tensor)
        self.current_stream(tensor.device).synchronize()
        return seen[0]

    def install(self, monkeypatch, level="torch.cuda"):
        self._fake_tensors(monkeypatch)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: self.count)
        if level == "link":
            monkeypatch.setattr(cuda, "link_to", functools.cache(functools.partial(Link, self)))
            return self
        monkeypatch.setattr(cuda, "_shared_link", functools.cache(cuda._shared_link.__wrapped__))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(self.threads))
        monkeypatch.setattr(torch.cuda, "Stream", functools.partial(Stream, self))
        for name in ("current_device", "set_device", "device", "current_stream", "stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: self.record_stream(*args), raising=False)

        def empty(*size, pin_memory=False, **options):
            return self.pin(*size).view(options["dtype"]) if pin_memory else _empty(*size, **options)

        monkeypatch.setattr(torch, "empty", empty)
        return self

    def _fake_tensors(self, monkeypatch):
        def to(tensor, *args, **kwargs):
            if has_torch_function_unary(tensor):
                return handle_torch_function(to, (tensor,), tensor, *args, **kwargs)
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is None or device.type != "cuda":
                return _to(tensor, *args, **kwargs)
            return tensor if tensor.is_cuda else self.send(_to(tensor, dtype or tensor.dtype), device, non_blocking)

        def device(tensor):
            return block.stream.device if (block := self.block_of(tensor)) else _device(tensor)

        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "device", property(device))
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: device(tensor).type == "cuda"))
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: device(tensor).type == "cpu"))


class Link:
    def __init__(self, gpu, device):
        self.gpu, self.device = gpu, gpu.current_stream(device).device
        self.side = Stream(gpu, self.device)

    def allocate_pinned(self, size):
        return self.gpu.pin(size)

    def upload(self, tensors):
        with self.gpu.stream(self.side):
            return [self.gpu.send(tensor, self.device) for tensor in tensors]

    def record_event(self):
        return self.side.record_event()

    def wait(self, event):
        self.gpu.current_stream(self.device).wait_event(event)

    def record_stream(self, tensor):
        self.gpu.record_stream(tensor, self.gpu.current_stream(self.device))


def _view(array, dtype, shape, strides, offset=0):
    return torch.from_numpy(array).view(dtype).as_strided(shape, strides, offset)
