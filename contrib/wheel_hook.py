"""Fills the wheel with what contrib/install installs. pip puts it under the environment's prefix.

WHEEL_PROFILE names the cargo profile, which is `release` by default.
"""

import os
import platform
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin import interface  # type: ignore[import-not-found]


class Install(interface.BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = TemporaryDirectory()
        prefix = Path(self.folder.name)
        profile = os.environ.get("WHEEL_PROFILE", "release")
        install = Path(self.root, "contrib/install")
        subprocess.run([install, "--profile", profile, prefix], check=True)

        # A wheel holds no links. These serve the linker, which takes a script in their place.
        for link in [path for path in prefix.glob("lib/ucr/*.so") if path.is_symlink()]:
            library = os.readlink(link)
            link.unlink()
            link.write_text(f"INPUT({library})\n")

        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
        build_data["shared_scripts"] = {str(prefix / "bin/ucr"): "ucr"}
        # With `bypass-selection`, a folder would bring none of its files.
        files = (it for top in ("include", "lib", "share") for it in prefix.glob(f"{top}/**/*"))
        build_data["shared_data"] = {
            str(it): str(it.relative_to(prefix)) for it in files if it.is_file()
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
