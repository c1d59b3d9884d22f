"""The model file: nested state in one safetensors file, with a format version and a checksum."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

FORMAT = "treeflow_dist"
VERSION = 2
MAX_FILE_BYTES = 2**31
TENSOR = "__tensor__"
STATE = "state"


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Write JSON values and tensors. The path keeps its old file until the new one is whole."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"A model file holds tensors and JSON values, not {type(value).__name__}."
            )
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {TENSOR: name}

    # The JSON is a tensor too, since a header holds only 100 MB, which level names can exceed.
    description = bytearray(json.dumps(state, default=set_aside), "ascii")
    tensors[STATE] = torch.frombuffer(description, dtype=torch.uint8)
    metadata = {"format": FORMAT, "version": str(VERSION), "sha256": _checksum("", tensors)}
    content = safetensors.torch.save(tensors, metadata)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(
            f"The model needs {len(content):,} bytes; the limit is {MAX_FILE_BYTES:,}."
        )
    path = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)


def read(path: str | os.PathLike[str]) -> tuple[int, dict[str, Any]]:
    """The format version of a file, and its content."""
    if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; a model file has at most {MAX_FILE_BYTES:,}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is not a TreeFlow model file.")
            if metadata.get("version") not in [str(each) for each in range(1, VERSION + 1)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this release reads "
                    f"versions 1 to {VERSION}. Upgrade treeflow_dist."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a TreeFlow model file: {error}") from None
    in_header = metadata.get(STATE, "")  # where format 1 has its JSON
    if metadata.get("sha256") != _checksum(in_header, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    version = int(metadata["version"])
    if (version == 1) != bool(in_header):
        raise ValueError(f"{path} is damaged: its content is not of format version {version}.")
    return version, json.loads(
        in_header or tensors[STATE].numpy().tobytes(),
        object_hook=lambda item: tensors[item[TENSOR]] if TENSOR in item else item,
    )
