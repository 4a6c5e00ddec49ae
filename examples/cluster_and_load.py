#!/usr/bin/env python3
"""The whole loop: embed, k-means, write by centroid, and load by rank.

    python3 examples/cluster_and_load.py out/

With CuPy the vectors are made on the GPU and written from there; without it, NumPy stands in.
"""

import sys
import zlib
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from datafusion_gpu_sink import DatasetWriter, load_tensor

ON_GPU = find_spec("cupy") is not None
xp = import_module("cupy" if ON_GPU else "numpy")

WORDS = ["red", "green", "blue", "fast", "slow", "cat", "dog", "bird", "river", "road", "sun"]
BATCHES, BATCH_ROWS, WIDTH, CENTROIDS, RANKS = 4, 2000, 64, 8, 2
WORD_VECTORS = xp.random.default_rng(0).standard_normal((1024, WIDTH), dtype=xp.float32)


def documents() -> Iterator[list[str]]:
    for first in range(0, BATCHES * BATCH_ROWS, BATCH_ROWS):
        rows = range(first, first + BATCH_ROWS)
        yield [" ".join(WORDS[row // 11**place % 11] for place in range(4)) for row in rows]


def embed(texts: list[str]) -> Any:
    """The sum of hashed word vectors. Put your model here."""
    words = [[zlib.crc32(word.encode()) % 1024 for word in text.split()] for text in texts]
    vectors = WORD_VECTORS[xp.asarray(words)].sum(axis=1)
    return vectors / xp.linalg.norm(vectors, axis=1, keepdims=True)


def nearest(vectors: Any, centroids: Any) -> Any:
    return ((centroids**2).sum(axis=1) - 2 * vectors @ centroids.T).argmin(axis=1)


def k_means(sample: Any) -> Any:
    centroids = sample[:: len(sample) // CENTROIDS][:CENTROIDS].copy()
    for _ in range(10):
        labels = nearest(sample, centroids)
        for label in xp.unique(labels).tolist():
            centroids[label] = sample[labels == label].mean(axis=0)
    return centroids


def main(path: str) -> None:
    centroids = k_means(embed(next(documents())))
    with DatasetWriter(path, partition_by=["centroid"], write_mode="overwrite") as writer:
        for batch, texts in enumerate(documents()):
            vectors = embed(texts)
            ids = xp.arange(len(texts)) + batch * BATCH_ROWS
            writer.write({"id": ids, "embedding": vectors, "centroid": nearest(vectors, centroids)})
    print(f"wrote {sum(file.rows for file in writer.files)} rows to {len(writer.files)} files")

    device = "cuda" if ON_GPU else "cpu"
    for rank in range(RANKS):
        share = load_tensor(
            path, "embedding", "float32", rank=rank, world_size=RANKS, device=device
        )
        print(f"rank {rank} has {xp.from_dlpack(share).shape} on {device}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "out/")
