"""Generates `heddle.v1` from the protocol's own files, whenever the package is built."""

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root).parent / "proto"
        names = ("job", "client", "report", "access", "master", "tunnel")
        files = [f"heddle/v1/{name}.proto" for name in names]
        flags = [f"-I{source}", f"--python_out={self.root}", f"--pyi_out={self.root}"]
        if protoc.main(["protoc", *flags, *files]) != 0:
            raise RuntimeError(f"cannot compile the protocol in {source}")
