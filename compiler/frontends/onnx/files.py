"""Opens a model's file, and says what it is when it is not ONNX."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from sketchfuse.ir.errors import UserError

_EXPORT_TORCH = "export it with torch.onnx.export"
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model itself; fetch that with `git lfs pull`"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint; unpack it, or {_EXPORT_TORCH}"),
    (0, b"\x80\x02", f"a pickle, such as a PyTorch checkpoint, and is never opened; {_EXPORT_TORCH}"),
    *((0, bytes((0x80, protocol)), f"a pickle, and is never opened; {_EXPORT_TORCH}") for protocol in (3, 4, 5)),
    (4, b"TFL3", "a TFLite model; convert it with tf2onnx"),
    (4, b"ORTM", "in ONNX Runtime's own format; use the .onnx file that it was made from"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model; convert it with tf2onnx"),
    (0, b"GGUF", "a GGUF file; export the model to ONNX"),
    (8, b'{"', "a safetensors file, which holds weights and no graph; export the model to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip; unpack it"),
    (0, b"<", "a web page; download the raw file"),
)


def load_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return parse_model(content, str(path))


def parse_model(content: bytes, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
        if model.HasField("graph"):
            return model
    except DecodeError:
        pass
    raise UserError(f"{what} is {_describe(content)}")


def _describe(content: bytes) -> str:
    if not content:
        return "empty; download or export it again"
    for offset, signature, description in _SIGNATURES:
        if content[offset:1024].lstrip(b"\r\n").startswith(signature):
            return description
    return "truncated, damaged or not an ONNX model; download or export it again"


def text(field: str | bytes) -> str:
    """A string field. Protobuf hands one back as bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")
