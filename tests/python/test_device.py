"""Frames that are on the device already."""

import unittest
from importlib.util import find_spec

import numpy as np
import pyarrow as pa

from datafusion_gpu_sink import DatasetWriter, sql, write_dataset
from support import IS_EMULATED, DeviceArray, PackageTest, arrays, as_table, emulated


def on_device(frame, **interface):
    return {name: DeviceArray(values, **interface) for name, values in frame.items()}


class DeviceTest(PackageTest):
    def test_every_dtype_on_every_engine(self):
        frame = arrays()
        for dtype in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f8"):
            frame[f"list of {dtype}"] = (frame["vector"] * 9 % 50 // 1).astype(dtype)
            frame[f"one {dtype}"] = (frame["id"] % 50).astype(dtype)
        frame["cube"] = frame["vector"].reshape(-1, 2, 4)
        for engine in ("auto", "cpu"):
            with self.subTest(engine=engine):
                write_dataset(
                    on_device(frame), self.out, "k", engine=engine, write_mode="overwrite"
                )
                self.assert_holds(as_table(frame))

    def test_host_and_device_columns_mix_and_a_frame_may_be_reused(self):
        frames = [arrays(first) for first in (0, 600, 1200)]
        for order_by in (None, "id"):
            reused = on_device(frames[0])
            with DatasetWriter(self.out, "k", order_by=order_by, write_mode="overwrite") as writer:
                for frame in frames:
                    for name in ("k", "vector"):
                        reused[name].set(frame[name])
                    writer.write(reused | {"id": frame["id"]})
                del reused
            self.assertEqual(len(writer.files), 3)
            self.assert_holds(as_table(*frames))

    @unittest.skipUnless(IS_EMULATED, "it reads the emulator's counters")
    def test_only_the_keys_visit_the_host_and_the_producer_is_waited_for(self):
        frame = arrays(rows=2000, width=256)
        data = on_device(frame)
        counters = ("uploaded", "fetched", "event_waits")
        before = [emulated(counter) for counter in counters]
        write_dataset(data, self.out, "k", compression=None)
        uploaded, fetched, waits = (emulated(c) - b for c, b in zip(counters, before, strict=True))
        self.assertEqual((fetched, waits), (frame["k"].nbytes, 3))
        self.assertLess(uploaded, frame["vector"].nbytes / 50)
        self.assert_holds(as_table(frame))

    def test_what_would_be_misread_is_refused(self):
        frame = arrays(rows=4, width=4)
        address = frame["vector"].ctypes.data
        for message, interface in [
            ("strided", {"strides": (4, 16)}),
            ("strided", {"shape": (4, 2), "strides": (16, 4)}),
            ("mask", {"mask": DeviceArray(frame["k"])}),
            ("little-endian", {"typestr": ">f4"}),
            ("not an address on a GPU", {"data": (address, False)}),
            ("allocation", {"shape": (4, 1 << 28)}),
        ]:
            data = frame | {"vector": DeviceArray(frame["vector"], **interface)}
            with self.subTest(message=message), self.assertRaisesRegex(ValueError, message):
                write_dataset(data, self.out, "k")
            self.assert_empty()
        write_dataset(on_device(frame), self.out, "k", engine="gpu")

    @unittest.skipUnless(IS_EMULATED, "it needs two devices")
    def test_the_write_follows_its_first_frame_and_refuses_another_device(self):
        frame = arrays()
        with self.assertRaisesRegex(ValueError, "'k' is on GPU 1, and those before it on GPU 0"):
            write_dataset(on_device(frame) | {"k": DeviceArray(frame["k"], device=1)}, self.out)
        with self.assertRaisesRegex(ValueError, r"on GPU 1, and this write uses \[0\]"):
            write_dataset(on_device(frame, device=1), self.out, "k", devices=0)
        self.assert_empty()
        write_dataset(on_device(frame, device=1), self.out, "k")
        self.assert_holds(as_table(frame))

    def test_sql_takes_a_copy(self):
        found = pa.table(sql("SELECT * FROM t", {"t": on_device(arrays())}))
        self.assertEqual(found.to_pydict(), as_table(arrays()).to_pydict())


@unittest.skipIf(IS_EMULATED, "these libraries need a card")
class LibraryTest(PackageTest):
    """Each frame is made by slow work on a stream that does not wait for the default one."""

    @unittest.skipUnless(find_spec("torch"), "PyTorch is not installed")
    def test_pytorch(self):
        import torch

        frame = arrays(rows=20_000, width=128)
        with torch.cuda.stream(torch.cuda.Stream()):
            made = {name: torch.from_numpy(values).cuda() for name, values in frame.items()}
            data = {name: torch.zeros_like(values) for name, values in made.items()}
            torch.cuda._sleep(10**9)
            for name in made:
                data[name].copy_(made[name])
            write_dataset(data, self.out, "k", engine="gpu")
        self.assert_holds(as_table(frame))
        for message, vectors in [
            ("strided", data["vector"][:, :4]),
            ("bfloat16", data["vector"].bfloat16()),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                write_dataset(data | {"vector": vectors}, self.out, "k")

    @unittest.skipUnless(find_spec("cupy"), "CuPy is not installed")
    def test_cupy(self):
        import cupy

        frame = arrays(rows=20_000, width=128)
        with cupy.cuda.Stream(non_blocking=True):
            data = {name: cupy.asarray(values) for name, values in frame.items()}
            busy = cupy.ones(1 << 28, np.float32)
            data["id"] -= 500
            for _ in range(500):
                busy += 1
                data["id"] += 1
            write_dataset(data, self.out, "k", engine="gpu")
        self.assert_holds(as_table(frame))
