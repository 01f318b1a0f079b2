"""`load`: an exported library as a Python function that allocates its own outputs."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuser_dsl.codegen import libraries
from fuser_dsl.codegen.cpu import threads
from fuser_dsl.errors import FuserError, InputError
from fuser_dsl.planning.arguments import flattened
from fuser_dsl.standalone.source import MANIFEST

FORMAT = 1
_MOST_SHAPES = 4096


def load(path: str | os.PathLike[str]) -> Library:
    """The function that `export` wrote to `path`. Loading a library runs code from it."""
    return Library(Path(path).expanduser())


class Library:
    """Call it with the inputs. It returns the output, or a tuple of several, with no gradients.

    It takes tensors, or NumPy arrays and then returns those. `manifest` describes it.
    """

    def __init__(self, path: Path) -> None:
        try:
            contents = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        if MANIFEST.encode() not in contents or not _is_whole(contents):
            raise InputError(f"{path} is not a whole library from fuser_dsl.export.")
        with libraries.in_memory(contents) as private:
            try:
                module = libraries.module(private)
            except RuntimeError as error:
                raise FuserError(f"Cannot load {path} on this machine: {error}") from error
            self.manifest: dict[str, Any] = json.loads(module[MANIFEST]())
            if self.manifest["format"] > FORMAT:
                raise FuserError(
                    f"{path} has format {self.manifest['format']}, and this version of fuser-dsl "
                    f"reads formats up to {FORMAT}. Upgrade fuser-dsl."
                )
            if self.manifest["target"]["kind"] == "cpu":
                threads.use_torch_threads(private)
        name = self.manifest["name"]
        self._run, self._describe = module[name], module[f"{name}_outputs"]
        self._dtypes = [getattr(torch, output["dtype"]) for output in self.manifest["outputs"]]
        self._layouts: dict[Hashable, list[dict[str, list[int]]]] = {}

    def __call__(self, *inputs: Any) -> Any:
        args = flattened(inputs)
        as_arrays = any(isinstance(x, np.ndarray) for x in args)
        args = [_plain(x) if isinstance(x, torch.Tensor) else x for x in args]
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        device = next(devices, self.manifest["target"]["kind"])
        if self.manifest["seeded"]:
            args.append(torch.empty((), dtype=torch.int64, device=device).random_())
        try:
            outputs = [
                torch.empty_strided(layout["shape"], layout["strides"], dtype=dtype, device=device)
                for layout, dtype in zip(self._layouts_for(args), self._dtypes, strict=True)
            ]
            self._run(*args, *outputs)
        except (BufferError, TypeError, ValueError) as error:
            raise InputError(str(error)) from None
        results = [y.numpy() for y in outputs] if as_arrays else outputs
        return results[0] if len(results) == 1 else tuple(results) or None

    def _layouts_for(self, args: Sequence[Any]) -> list[dict[str, list[int]]]:
        key = tuple(getattr(x, "shape", None) for x in args)
        if (layouts := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MOST_SHAPES:
                self._layouts.clear()
            layouts = self._layouts[key] = json.loads(self._describe(*args))
        return layouts

    def __repr__(self) -> str:
        manifest = self.manifest
        inputs = ", ".join(f"{x['name']}: {_typed(x)}" for x in manifest["inputs"])
        outputs = ", ".join(map(_typed, manifest["outputs"])) or "nothing"
        kernels = ", ".join(f"{k['scheduler']} ({k['origin']})" for k in manifest["kernels"])
        lines = [
            f"for {manifest['target']['name']} ({manifest['target']['arch']})",
            f"kernels: {kernels}",
            *(f"{size} is at most {limit}" for size, limit in manifest["limits"].items()),
        ]
        return "\n  ".join([f"{manifest['name']}({inputs}) -> {outputs}", *lines])


def _plain(x: torch.Tensor) -> torch.Tensor:
    """DLPack has no word for a gradient, or for a negation that is put off."""
    return x.detach().resolve_neg() if x.requires_grad or x.is_neg() else x


def _typed(x: dict[str, Any]) -> str:
    shape = f"[{', '.join(map(str, x['shape']))}]" if "shape" in x else ""
    return f"{x['dtype']}{shape}"


def _is_whole(contents: bytes) -> bool:
    """Whether it is an ELF file that reaches its table of sections. Mapping less would crash."""
    if len(contents) < 64 or not contents.startswith(b"\x7fELF"):
        return False
    start, size, count = struct.unpack_from("<Q10xHH", contents, 40)
    return bool(start + size * count <= len(contents))
