"""Puts the `mvcc-log` binary into the wheel: the one that MVCC_LOG_BINARY names, or else a new release build.

MVCC_LOG_PLATFORM is the wheel's platform tag, for a binary that was built to run on other machines.
MVCC_LOG_NOTICES names a file with the licences of what that binary has built in.
"""

import json
import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BinaryHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        binary = os.environ.get("MVCC_LOG_BINARY") or build(Path(self.root).parent)
        platform = os.environ.get("MVCC_LOG_PLATFORM") or sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["shared_scripts"] = {binary: "mvcc-log"}
        if notices := os.environ.get("MVCC_LOG_NOTICES"):
            build_data["extra_metadata"] = {notices: Path(notices).name}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"


def build(crate: Path) -> str:
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=crate, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return next(str(path) for message in messages if (path := json.loads(message).get("executable")))
