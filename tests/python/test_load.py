"""`load_tensor`, and the example that uses everything."""

import datetime
import gc
import subprocess
import sys
import unittest
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

from datafusion_gpu_sink import load_tensor, write_dataset
from support import IS_EMULATED, DeviceArray, PackageTest, arrays, as_table, emulated


class LoadTest(PackageTest):
    def setUp(self):
        super().setUp()
        self.frame = arrays()
        write_dataset(self.frame, self.out, "k")
        self.vectors = self.frame["vector"][np.argsort(self.frame["k"], kind="stable")]

    def test_ranks_share_the_rows_and_numpy_takes_them_without_a_copy(self):
        tensors = [
            load_tensor(self.out, "vector", np.float32, rank=n, world_size=7) for n in range(7)
        ]
        self.assertEqual(repr(tensors[0]), "Tensor(shape=[86, 8], dtype=float32, device=cpu)")
        shares = list(map(np.from_dlpack, tensors))
        self.assertTrue(np.shares_memory(shares[0], np.from_dlpack(tensors[0])))
        self.assertTrue(shares[0].flags.writeable)
        del tensors
        gc.collect()
        assert_array_equal(np.concatenate(shares), self.vectors)
        share = load_tensor(
            [self.out], "vector", "f32", rank=1, rows_per_rank=[590, 10], shape=(-1, 8)
        )
        assert_array_equal(np.from_dlpack(share), self.vectors[590:])

    def test_keys_of_every_type(self):
        tensor = load_tensor(self.out, "id", np.dtype("int64"), keys={"k": np.array([2, 9, 0])})
        ids = np.from_dlpack(tensor)
        expected = [list(range(2, 600, 3)), [], list(range(0, 600, 3))]
        self.assertEqual([ids[rows].tolist() for rows in tensor.key_rows], expected)

        path = self.directory / "typed"
        days = [datetime.date(2027, 1, 2), None]
        data = {"a": [True, False], "b": [2.0, 1e-7], "c": days, "d": ["x/y", "é"]}
        files = write_dataset(data | {"v": [1, 2]}, path, list(data))
        tensor = load_tensor(path, "v", "int64", keys=[file.key for file in files])
        self.assertEqual(np.from_dlpack(tensor).tolist(), [2, 1])

    def test_out_is_filled_on_the_host_and_on_the_device(self):
        host, device = np.zeros_like(self.vectors), DeviceArray(np.zeros_like(self.vectors))
        self.assertTrue(
            np.shares_memory(np.from_dlpack(load_tensor(self.out, "vector", out=host)), host)
        )
        self.assertEqual(load_tensor(self.out, "vector", out=device).device, 0)
        assert_array_equal(host, self.vectors)
        assert_array_equal(device.get(), self.vectors)

    def test_a_device_tensor_is_written_again_through_dlpack_and_then_freed(self):
        before = IS_EMULATED and emulated("allocated")
        data = {
            name: load_tensor(self.out, name, dtype, device="cuda:0")
            for name, dtype in [("id", "int64"), ("vector", "float32")]
        }
        self.assertEqual(data["id"].__dlpack_device__(), (2, 0))
        data["id"].__dlpack__()
        write_dataset(data, self.directory / "again", engine="gpu")
        self.assert_holds(as_table(self.frame).drop_columns("k"), self.directory / "again")
        del data
        # A reference that another thread let go of is dropped at the next call.
        load_tensor(self.out, "id", "int64")
        self.assertEqual(IS_EMULATED and emulated("allocated"), before)

    def test_a_conversion_warns_and_raw_files_are_dealt_in_turn(self):
        with self.assertWarnsRegex(UserWarning, "converting to float16"):
            halves = load_tensor(self.out, "vector", "torch.float16")
        assert_array_equal(np.from_dlpack(halves), self.vectors.astype(np.float16))
        self.vectors.tofile(self.directory / "a.bin")
        options = {"last_dim": 8, "rank": 1, "world_size": 2, "block_rows": 1}
        dealt = load_tensor(self.directory / "*.bin", dtype="float32", **options)
        assert_array_equal(np.from_dlpack(dealt), self.vectors[1::2])

    def test_errors(self):
        frozen = np.zeros_like(self.vectors)
        frozen.flags.writeable = False
        for kind, message, options in [
            (ValueError, "give dtype", {}),
            (ValueError, "strict mode", {"dtype": "float64", "strict": True}),
            (ValueError, "no rank 2", {"dtype": "f32", "rank": 2, "world_size": 2}),
            (ValueError, "device cannot be", {"dtype": "f32", "device": "tpu"}),
            (TypeError, "keys is", {"dtype": "f32", "keys": {"k": 1}}),
            (ValueError, "out has the shape", {"out": np.zeros((8, 600), np.float32)}),
            (ValueError, "strided", {"out": np.zeros((8, 600), np.float32).T}),
            (ValueError, "out is float32, and dtype", {"out": frozen, "dtype": "int32"}),
            (ValueError, "read-only", {"out": frozen}),
            (TypeError, "no DLPack", {"out": [0]}),
        ]:
            with self.subTest(message=message), self.assertRaisesRegex(kind, message):
                load_tensor(self.out, "vector", **options)

    @unittest.skipIf(IS_EMULATED or not find_spec("torch") or not find_spec("cupy"), "needs a card")
    def test_pytorch_and_cupy_take_it_without_a_copy(self):
        import cupy
        import torch

        tensor = load_tensor(self.out, "vector", torch.float32, device=torch.device("cuda", 0))
        in_torch, in_cupy = torch.from_dlpack(tensor), cupy.from_dlpack(tensor)
        self.assertEqual(in_torch.data_ptr(), in_cupy.data.ptr)
        assert_array_equal(in_cupy.get(), self.vectors)
        load_tensor(self.out, "vector", out=in_torch.zero_())
        assert_array_equal(in_torch.cpu().numpy(), self.vectors)

    def test_the_example(self):
        example = Path(__file__).parents[2] / "examples/cluster_and_load.py"
        printed = subprocess.check_output(
            [sys.executable, example, self.directory / "e"], text=True
        )
        self.assertRegex(
            printed, r"wrote 8000 rows to 8 files\n(rank \d has \(4000, 64\) on \w+\n){2}"
        )
