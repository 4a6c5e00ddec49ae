"""Real sentences, their embeddings by all-MiniLM-L6-v2, and a k-means centroid for each."""

import re
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import pyarrow as pa
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

# The ONNX export of sentence-transformers/all-MiniLM-L6-v2, which needs no PyTorch.
MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
CENTROIDS = 32
KMEANS_ROUNDS = 25

Matrix = NDArray[np.float32]


def embedded_sentences() -> pa.Table:
    sentences = _sentences()
    vectors = _embed(sentences)
    embedding = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table(
        {
            "id": np.arange(len(sentences), dtype=np.int64),
            "text": sentences,
            "embedding": embedding.cast(pa.list_(pa.float32())),
            "centroid": _cluster(vectors),
        }
    )


def _sentences() -> list[str]:
    """The distinct sentences of Python's language reference."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    found = (part for text in paragraphs for part in re.split(r"(?<=[.:]) (?=[A-Z])", text))
    return list(dict.fromkeys(part for part in found if re.fullmatch(r"[A-Z].{19,}[.:]", part)))


def _embed(sentences: list[str]) -> Matrix:
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.truncation = Truncation(max_length=MAX_TOKENS)
    # One sentence at a time needs no padding, and is as fast on a CPU.
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    sums = []
    for sentence in sentences:
        ids = np.array([encode(sentence).ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        (tokens,) = model.run(["last_hidden_state"], inputs)
        sums.append(tokens.sum(axis=1))
    # The model's embedding is the mean of its tokens, at unit length.
    return _unit_length(np.concatenate(sums))


def _cluster(vectors: Matrix) -> NDArray[np.int32]:
    """Lloyd's algorithm, by cosine similarity."""
    centroids = np.random.default_rng(0).choice(vectors, CENTROIDS, replace=False)
    for _ in range(KMEANS_ROUNDS):
        nearest = np.argmax(vectors @ centroids.T, axis=1)
        for used in np.unique(nearest):
            centroids[used] = _unit_length(vectors[nearest == used].sum(axis=0))
    return np.asarray(nearest, dtype=np.int32)


def _unit_length(vectors: Matrix) -> Matrix:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True), dtype=np.float32)
