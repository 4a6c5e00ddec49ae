"""Compares tables bit for bit, whichever Arrow layout a reader chose for a column."""

import pyarrow as pa

ID = "id"


def differences(expected: pa.Table, actual: pa.Table) -> list[str]:
    """One message for each column that differs. Rows are matched by the column `id`."""
    if sorted(actual.column_names) != sorted(expected.column_names):
        return [f"has the columns {actual.column_names}, not {expected.column_names}"]
    if actual.num_rows != expected.num_rows:
        return [f"has {actual.num_rows} rows, not {expected.num_rows}"]

    expected_order, actual_order = (table[ID].to_numpy().argsort() for table in (expected, actual))
    ids = expected[ID].take(expected_order)
    messages = []
    for field in expected.schema:
        wanted = _plain(expected[field.name], field.type).take(expected_order)
        try:
            found = _plain(actual[field.name], field.type).take(actual_order)
        except pa.ArrowException as error:
            messages.append(f"{field.name} is {actual[field.name].type}, not {field.type}: {error}")
            continue
        bits = _plain_type(field.type, floats_as_bits=True)
        if (row := _first_difference(wanted.view(bits), found.view(bits))) is not None:
            messages.append(
                f"{field.name} differs at id {ids[row]}: {_show(found, row, bits)}, "
                f"not {_show(wanted, row, bits)}"
            )
    return messages


def _plain(column: pa.ChunkedArray, expected: pa.DataType) -> pa.Array:
    # Keys that a reader left as text must be parsed before text becomes bytes.
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.cast(_plain_type(expected)).combine_chunks()


def _plain_type(kind: pa.DataType, floats_as_bits: bool = False) -> pa.DataType:
    """The one layout in which all of the types that hold these values are compared."""

    def plain(child: pa.DataType) -> pa.DataType:
        return _plain_type(child, floats_as_bits)

    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_map(kind):
        entry = pa.struct({"key": plain(kind.key_type), "value": plain(kind.item_type)})
        return pa.large_list(entry)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: plain(field.type) for field in kind})
    if pa.types.is_nested(kind):
        return pa.large_list(plain(kind.value_type))
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if pa.types.is_floating(kind) and floats_as_bits:
        return pa.type_for_alias(f"uint{kind.bit_width}")
    return kind


def _first_difference(wanted: pa.Array, found: pa.Array) -> int | None:
    if wanted.equals(found):
        return None
    return next(row for row in range(len(wanted)) if not wanted[row].equals(found[row]))


def _show(column: pa.Array, row: int, bits: pa.DataType) -> str:
    def line(array: pa.Array) -> str:
        return array.slice(row, 1).to_string(skip_new_lines=True, container_window=8)[1:-1][:300]

    # Two NaNs print alike.
    return (
        line(column) if bits == column.type else f"{line(column)} (bits {line(column.view(bits))})"
    )
