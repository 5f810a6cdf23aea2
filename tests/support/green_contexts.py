"""Green contexts, which have only some of a GPU's SMs. torch makes only the default split, so these come from
the driver."""

import contextlib
import ctypes

import torch

_SM_RESOURCE, _DEFAULT_STREAM, _NON_BLOCKING = 1, 1, 1
_SM_COUNT_AT = 96


def _driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, (name, status)


def current_context():
    context = ctypes.c_void_p()
    _driver("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


class GreenContext:
    """`sms` SMs, or with `remainder` those that they leave. `scattered` ones need not make large clusters."""

    def __init__(self, sms, remainder=False, scattered=False):
        whole, part, rest = (ctypes.create_string_buffer(1024) for _ in range(3))
        description, green, stream, self._context = (ctypes.c_void_p() for _ in range(4))
        device, groups = torch.cuda.current_device(), ctypes.c_uint(1)
        _driver("cuDeviceGetDevResource", device, whole, _SM_RESOURCE)
        _driver("cuDevSmResourceSplitByCount", part, ctypes.byref(groups), whole, rest, int(scattered), sms)
        taken = rest if remainder else part
        _driver("cuDevResourceGenerateDesc", ctypes.byref(description), taken, 1)
        _driver("cuGreenCtxCreate", ctypes.byref(green), description, device, _DEFAULT_STREAM)
        _driver("cuGreenCtxStreamCreate", ctypes.byref(stream), green, _NON_BLOCKING, 0)
        _driver("cuCtxFromGreenCtx", ctypes.byref(self._context), green)
        self.stream = torch.cuda.ExternalStream(stream.value)
        self.sms = ctypes.c_uint.from_buffer(taken, _SM_COUNT_AT).value

    @contextlib.contextmanager
    def made_current(self):
        _driver("cuCtxPushCurrent_v2", self._context)
        try:
            yield
            torch.cuda.synchronize()
        finally:
            _driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
