"""The bodies of the Open Inference Protocol, with its binary tensors, which Triton's client sends.

Each input tensor is one column, with the rows along its first axis.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from recjax.errors import suggest
from recjax.server import search
from recjax.server.batching import Job, Outputs
from recjax.server.instances import job_of, signature_of
from recjax.server.limits import Limits, Refusal, json_object, option
from recjax.serving.columns import Column
from recjax.serving.version import Version

HEADER_LENGTH = "inference-header-content-length"
DATATYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
_NAMES = {dtype.name: name for name, dtype in DATATYPES.items()}


class Wanted(NamedTuple):
    """The request's id, and for each output that it asks for, whether in binary."""

    id: str | None
    outputs: dict[str, bool]


def datatype_of(column: Column) -> str:
    return {"number": "FP64", "integer": "INT64"}.get(column.kind, "BYTES")


def describe(version: Version) -> dict[str, Any]:
    """Returns the tensors of the default signature."""
    signature = version.export.contents.signature(None)
    return {
        "inputs": [
            {"name": c.name, "datatype": datatype_of(c), "shape": [-1, *[c.size or -1] * c.is_list]}
            for c in version.encoder.columns(signature)
        ],
        "outputs": [
            {"name": each.name, "datatype": _NAMES[each.dtype], "shape": [-1, *each.shape]}
            for each in signature.outputs
        ],
    }


def read_request(
    body: bytes, header_length: str | None, version: Version, limits: Limits
) -> tuple[Job, Wanted]:
    """Reads a request. Where others have more rows, the tensors of one row are the context."""
    length = len(body)
    if header_length is not None:
        if not header_length.isdecimal() or len(header_length) > 18 or int(header_length) > length:
            raise Refusal(400, "Inference-Header-Content-Length is not a length within the body.")
        length = int(header_length)
    content, binary = json_object(body[:length]), memoryview(body)[length:]
    parameters = option(content, "parameters", dict) or {}
    known = {
        column.name: column for column in version.encoder.columns(signature_of(version, parameters))
    }
    columns: dict[str, list] = {}
    for tensor in _named(content, "inputs"):
        if (name := tensor["name"]) in columns:
            raise Refusal(400, f"There are two inputs named {name!r}.")
        size = option(option(tensor, "parameters", dict) or {}, "binary_data_size", int)
        if size is not None and not 0 <= size <= len(binary):
            raise Refusal(400, f"The binary data of {name!r} does not lie within the body.")
        data, binary = (None, binary) if size is None else (binary[:size], binary[size:])
        columns[name] = _column(tensor, data, name in known and known[name].is_dense, limits)
    if not columns:
        raise Refusal(400, 'The body must have "inputs", with a tensor for each column.')
    counts = {len(values) for values in columns.values()}
    if len(counts - {1}) > 1:
        raise Refusal(400, f"The inputs have different numbers of rows: {sorted(counts)}.")
    shared = [name for name, values in columns.items() if len(values) == 1 and len(counts) > 1]
    context = {name: columns.pop(name)[0] for name in shared}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    job = job_of(version, parameters, rows, context)
    return job, _wanted(content, parameters, job)


def write_response(
    head: dict[str, str], wanted: Wanted, outputs: Outputs
) -> tuple[bytes, dict[str, str]]:
    """Returns the body and its headers."""
    tensors, parts = [], []
    for name, is_binary in wanted.outputs.items():
        values = outputs[name]
        tensor: dict[str, Any] = {"name": name, "datatype": _NAMES[values.dtype.name]}
        is_text = values.dtype == object
        texts = ["" if each is None else str(each) for each in values.flat] if is_text else []
        if is_binary:
            data = (len(each).to_bytes(4, "little") + each for each in map(str.encode, texts))
            parts.append(b"".join(data) if is_text else values.tobytes())
            tensor["parameters"] = {"binary_data_size": len(parts[-1])}
        else:
            tensor["data"] = texts if is_text else values.ravel().tolist()
        tensors.append(tensor | {"shape": values.shape})
    content = head | ({} if wanted.id is None else {"id": wanted.id}) | {"outputs": tensors}
    text = pydantic_core.to_json(content, inf_nan_mode="strings")
    if not parts:
        return text, {"content-type": "application/json"}
    headers = {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return b"".join([text, *parts]), headers


def _named(content: dict[str, Any], key: str) -> list[dict[str, Any]]:
    tensors = option(content, key, list) or []
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in tensors):
        raise Refusal(400, f"Each of {key!r} must be an object with a name.")
    return tensors


def _wanted(content: dict[str, Any], parameters: dict[str, Any], job: Job) -> Wanted:
    names = search.OUTPUTS if job.search else tuple(each.name for each in job.signature.outputs)
    default, outputs = bool(option(parameters, "binary_data_output", bool)), {}
    for tensor in _named(content, "outputs"):
        if (name := tensor["name"][:200]) not in names:
            raise Refusal(400, f"The model has no output {name!r}. {suggest(name, names)}")
        own = option(tensor, "parameters", dict) or {}
        for key in own.keys() & {"classification", "shared_memory_region"}:
            raise Refusal(400, f"This server has no {key} for outputs.")
        is_binary = option(own, "binary_data", bool)
        outputs[name] = default if is_binary is None else is_binary
    return Wanted(option(content, "id", str), outputs or dict.fromkeys(names, default))


def _column(
    tensor: dict[str, Any], data: memoryview | None, is_dense: bool, limits: Limits
) -> list:
    """Returns a tensor's rows: values for the shapes `[n]` and `[n, 1]`, and lists for `[n, k]`."""
    name, shape = tensor["name"], option(tensor, "shape", list) or []
    if (datatype := option(tensor, "datatype", str)) not in DATATYPES:
        raise Refusal(400, f"The datatype of {name!r} must be one of {', '.join(DATATYPES)}.")
    if len(shape) not in (1, 2) or not all(type(size) is int and size >= 0 for size in shape):
        raise Refusal(400, f"The shape of {name!r} must be [rows] or [rows, values].")
    limits.check_rows(shape[0])
    dtype, values = DATATYPES[datatype], option(tensor, "data", list)
    try:
        if data is not None:
            values = _texts(data) if datatype == "BYTES" else np.frombuffer(data, dtype).tolist()
        elif values is None:
            raise Refusal(400, f"The input {name!r} has no data.")
        elif all(isinstance(row, list) for row in values):
            values = [value for row in values for value in row]
    except ValueError:
        raise Refusal(400, f"The binary data of {name!r} is not of type {datatype}.") from None
    if len(values) != math.prod(shape):
        raise Refusal(400, f"The input {name!r} has {len(values)} values, and the shape {shape}.")
    if datatype in ("FP16", "FP32") and not is_dense:
        # Ids and buckets are read with regard to the digits that such a float can hold.
        with np.errstate(over="ignore"):
            values = [np.float32(x) if type(x) is float else x for x in values]
    if len(shape) == 1 or (width := shape[1]) == 1:
        return values
    return [values[row * width : (row + 1) * width] for row in range(shape[0])]


def _texts(data: memoryview) -> list[str]:
    """Reads texts that each follow their length in four bytes."""
    texts, end = [], 0
    while end < len(data):
        start = end + 4
        if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
            raise ValueError
        texts.append(str(data[start:end], "utf-8"))
    return texts
