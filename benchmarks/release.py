"""An earlier release's source, taken from this clone's history into the user's cache."""

import io
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from benchmarks.processes import ROOT

DEFAULT_COMMIT = "93624c3"


def source(commit: str) -> Path:
    """Return the folder that holds that commit's `backchat` package."""
    found = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")
    if found.returncode:
        raise SystemExit(
            f"The commit {commit} is not in this clone. Fetch it (git fetch --unshallow), "
            "name another with --release, or leave `release` out with --only."
        )
    full_hash = found.stdout.decode().strip()
    folder = platformdirs.user_cache_path("backchat") / "releases" / full_hash
    if not folder.exists():
        archive = _git("archive", "--format=zip", full_hash, "backchat")
        if archive.returncode:
            raise SystemExit(f"Cannot take backchat/ from {commit}: {archive.stderr.decode().strip()}")
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(unfinished)
        unfinished.rename(folder)
    return folder


def check_imported(folder: Path, environment: Mapping[str, str]) -> None:
    """An installed backchat that took precedence would be timed under the release's name."""
    command = [sys.executable, "-c", "import backchat; print(backchat.__file__)"]
    imported = subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()
    if Path(imported).resolve().parents[1] != folder.resolve():
        raise SystemExit(f"Python imports {imported}, and not the backchat in {folder}")


def _git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=False)
