"""Checks a model folder before any rank reads it, so that a bad file is named once and plainly."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stallwatch.engine.errors import SetupError
from stallwatch.engine.models.sharding import shard_for, weight_table
from stallwatch.engine.models.spec import ModelSpec

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        _refuse_lfs_pointer(path, content)
        parsed = json.loads(content)
    except OSError as error:
        raise _unreadable(path, error) from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). {_fetch_again(path)}") from None
    if not isinstance(parsed, dict):
        raise SetupError(f"{path} holds no JSON object. {_fetch_again(path)}")
    return parsed


def weight_file_names(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise SetupError(f"{folder / INDEX_FILE} has no weight_map. {_fetch_again(folder / INDEX_FILE)}")
    return sorted({str(name) for name in weight_map.values()})


def locate_tensors(folder: Path, spec: ModelSpec) -> dict[str, str]:
    """The file that holds each of the model's tensors."""
    wanted = {s.name: s.shape for slices in weight_table(spec, shard_for(spec, 0, 1)).values() for s in slices}
    files: dict[str, str] = {}
    for path in _weight_files(folder):
        for name, entry in _read_header(path).items():
            if name in wanted:
                _check_tensor(path, name, entry, wanted[name])
                files[name] = str(path)
            elif not (name.endswith("rotary_emb.inv_freq") or name == "lm_head.weight"):  # both are redundant
                raise SetupError(
                    f"{path} holds {name}, which config.json has no place for. "
                    "Use the config.json that came with these weights."
                )
    if missing := sorted(wanted.keys() - files.keys()):
        raise SetupError(
            f"The weights in {folder} lack {len(missing)} tensors, such as {missing[0]}. "
            "Download the whole model again, with its own config.json."
        )
    return files


def _weight_files(folder: Path) -> Iterable[Path]:
    if (folder / INDEX_FILE).exists() or (folder / SINGLE_FILE).exists():
        return [folder / name for name in weight_file_names(folder)]
    if others := sorted(folder.glob("*.safetensors")):
        return others
    raise SetupError(
        f"{folder} has no .safetensors weights, and pickled ones (.bin, .pt) are never loaded. "
        "Download or convert the model as safetensors, or use --load-format dummy for random weights."
    )


def _read_header(path: Path) -> dict[str, Any]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
            _refuse_lfs_pointer(path, opening)
            header_size = int.from_bytes(opening[:8], "little")
            if header_size > _MAX_HEADER_BYTES:
                raise ValueError("no header")
            _require_size(path, size, 8 + header_size)
            file.seek(8)
            header: dict[str, Any] = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        data_size = max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except OSError as error:
        raise _unreadable(path, error) from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise SetupError(f"{path} is not a safetensors file. {_fetch_again(path)}") from None
    _require_size(path, size, 8 + header_size + data_size)
    if size > 8 + header_size + data_size:
        raise SetupError(f"{path} is damaged: it is longer than its header says. {_fetch_again(path)}")
    return header


def _check_tensor(path: Path, name: str, entry: dict[str, Any], shape: tuple[int, ...]) -> None:
    if entry.get("dtype") not in _FLOAT_DTYPES:
        raise SetupError(f"{name} in {path} is quantised ({entry.get('dtype')}). Use an unquantised checkpoint.")
    if entry.get("shape") != list(shape):
        raise SetupError(
            f"{name} in {path} has the shape {entry.get('shape')}, but config.json implies {list(shape)}. "
            "Use the config.json that came with these weights."
        )


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise SetupError(f"{path} is truncated: {size:,} bytes of at least {needed:,}. {_fetch_again(path)}")


def _refuse_lfs_pointer(path: Path, opening: bytes) -> None:
    if opening.startswith(_LFS_POINTER):
        raise SetupError(
            f"{path} is a git-lfs pointer, not the file itself. Run `git lfs install && git lfs pull` in {path.parent}."
        )


def _unreadable(path: Path, error: OSError) -> SetupError:
    remedy = "Download the model again." if isinstance(error, FileNotFoundError) else "Make it readable."
    return SetupError(f"{path} can't be read ({error.strerror}). {remedy}")


def _fetch_again(path: Path) -> str:
    # The hub cache links to its blobs, and would link the same bad blob again.
    return f"Delete {path.resolve() if path.is_symlink() else 'it'} and download it again."
