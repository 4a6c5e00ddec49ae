"""A scratch directory, and device memory from the driver, whether it is real or emulated."""

import ctypes
import tempfile
import unittest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from compare import differences

ENGINES = ("gpu", "cpu")
NON_BLOCKING = 1
IS_EMULATED = not Path("/dev/nvidiactl").exists()
DRIVER = ctypes.CDLL("libcuda.so" if IS_EMULATED else "libcuda.so.1")


def call(name, *arguments, device=0):
    context = ctypes.c_void_p()
    assert DRIVER.cuInit(0) == 0
    assert DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    DRIVER.cuCtxPushCurrent_v2(context)
    status = getattr(DRIVER, name)(*arguments)
    DRIVER.cuCtxPopCurrent_v2(None)
    assert status == 0, f"{name}: {status}"


def emulated(counter):
    DRIVER.emulator_get.restype = ctypes.c_longlong
    return DRIVER.emulator_get(counter.encode())


class DeviceArray:
    """A copy of a NumPy array, with `__cuda_array_interface__`. It is still on its way."""

    def __init__(self, values, device=0, **interface):
        self._shape, self._dtype, self._device = values.shape, values.dtype, device
        self._address, self._stream = ctypes.c_uint64(), ctypes.c_void_p()
        call("cuStreamCreate", ctypes.byref(self._stream), NON_BLOCKING, device=device)
        size = ctypes.c_size_t(values.nbytes // 16 * 16 + 16)
        call("cuMemAlloc_v2", ctypes.byref(self._address), size, device=device)
        self._upload(values)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self._address.value, False),
            "typestr": values.dtype.str,
            "shape": values.shape,
            "stream": self._stream.value,
        } | interface

    def _upload(self, values):
        host, size = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.nbytes)
        call("cuMemcpyHtoDAsync_v2", self._address, host, size, self._stream, device=self._device)

    def _wait(self):
        call("cuStreamSynchronize", self._stream, device=self._device)

    def set(self, values):
        self._upload(values)
        self._wait()

    def get(self):
        self._wait()
        values = np.empty(self._shape, self._dtype)
        host, size = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.nbytes)
        call("cuMemcpyDtoH_v2", host, self._address, size, device=self._device)
        return values

    def __del__(self):
        call("cuMemFree_v2", self._address, device=self._device)
        call("cuStreamDestroy_v2", self._stream, device=self._device)


def arrays(first=0, rows=600, width=8):
    ids = np.arange(first, first + rows)
    vectors = np.random.default_rng(first).standard_normal((rows, width), dtype=np.float32)
    return {"id": ids, "k": (ids % 3).astype(np.int32), "vector": vectors}


def as_table(*frames):
    def column(values):
        array = pa.array(values.ravel())
        for width in reversed(values.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, width)
        return array

    return pa.concat_tables(pa.table({n: column(v) for n, v in it.items()}) for it in frames)


class PackageTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.out = self.directory / "out"

    def read(self, path=None):
        return ds.dataset(path or self.out, partitioning="hive").to_table()

    def assert_holds(self, expected, path=None):
        self.assertEqual(differences(expected, self.read(path)), [])

    def assert_empty(self):
        self.assertEqual(list(self.directory.iterdir()), [])
