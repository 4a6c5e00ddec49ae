"""Finds the protocol through which an object gives up its data without a copy."""

from collections.abc import Mapping
from typing import Any

from ._native import Lent, Source

DLPACK_GPU_TYPES = (2, 13)
LEGACY_DEFAULT_STREAM = 1


def source(data: Any) -> Source:
    if _is_from(data, "cudf") and hasattr(data, "columns"):
        data = {name: data[name] for name in data.columns}
    if isinstance(data, Mapping):
        return Source.from_columns([(str(name), _column(name, data[name])) for name in data])
    has_stream = hasattr(data, "__arrow_c_stream__") and getattr(data, "is_cpu", True) is not False
    if has_stream:
        return Source.from_stream(data.__arrow_c_stream__())
    if capsules := _arrow_capsules(data):
        return Source.from_table(capsules)
    raise TypeError(
        f"cannot write a {type(data).__name__}: pass a dict of arrays, "
        "or an object with the Arrow stream or array protocol"
    )


def lend(array: Any) -> Lent | None:
    """DLPack comes first, since PyTorch's array interface does not name its stream."""
    if hasattr(array, "__dlpack__"):
        is_on_gpu = array.__dlpack_device__()[0] in DLPACK_GPU_TYPES
        stream = LEGACY_DEFAULT_STREAM if is_on_gpu else None
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
        return Lent.from_dlpack(capsule, stream)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise ValueError("an array with a mask can be passed only through Arrow")
    return Lent.from_cuda_array(
        array,
        interface["data"],
        interface["typestr"],
        interface["shape"],
        interface.get("strides"),
        # Before version 3 there was no way to name one.
        interface.get("stream", LEGACY_DEFAULT_STREAM),
    )


def _is_from(value: object, package: str) -> bool:
    return type(value).__module__.partition(".")[0] == package


def _arrow_capsules(value: Any) -> tuple[object, object] | None:
    for name in ("__arrow_c_device_array__", "__arrow_c_array__"):
        if hasattr(value, name):
            schema, array = getattr(value, name)()
            return schema, array
    return None


def _column(name: object, values: Any) -> Lent | tuple[object, object]:
    if _is_from(values, "cudf"):
        values = _from_cudf(values)
    if hasattr(values, "__array_interface__") and hasattr(values, "flags"):
        if values.dtype.kind not in "biuf" or hasattr(values, "mask"):
            return _through_pyarrow(name, values)
        values = values.astype(values.dtype.newbyteorder("="), order="C", copy=False)
    if capsules := _arrow_capsules(values):
        return capsules
    # The tensor of a series would lose its NULLs.
    if not hasattr(values, "__arrow_c_stream__") and (lent := lend(values)):
        return lent
    return _through_pyarrow(name, values)


def _from_cudf(series: Any) -> Any:
    """Its column on the device knows nothing of categories, field names, precision or time zone."""
    items = getattr(series.dtype, "leaf_type", series.dtype)
    is_plain = getattr(items, "kind", "") in tuple("biuf") or str(items) in (
        "object",
        "str",
        "string",
    )
    return series.to_pylibcudf()[0] if is_plain else series.to_arrow()


def _through_pyarrow(name: object, values: Any) -> tuple[object, object]:
    try:
        import pyarrow as pa
    except ImportError:
        raise TypeError(f"column {name!r}: a {type(values).__name__} needs PyArrow") from None
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise TypeError(f"column {name!r} is one value, and not an array")
    is_chunked = hasattr(values, "__arrow_c_stream__")
    array = pa.chunked_array(values).combine_chunks() if is_chunked else pa.array(values)
    schema, capsule = array.__arrow_c_array__()
    return schema, capsule
