"""Stored results: a JSON file per card or processor, a line per case."""

import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "benchmarks" / "results"


def provenance() -> dict[str, str]:
    """The commit and library versions, kept per case since cases are measured again singly."""
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    libraries = [
        f"{name} {installed[name]}"
        for name in ("torch", "triton", "transformers")
        if name in installed
    ]
    return {
        "commit": os.environ.get("FASTMSA_COMMIT") or _commit(),
        "versions": ", ".join([f"Python {platform.python_version()}", *libraries]),
    }


def _commit() -> str:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(ROOT), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        code = ["fastmsa", "kernels", "benchmarks/*.py"]
        changed = git("status", "--porcelain", "--", *code)
        return git("rev-parse", "--short", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def read(path: Path) -> dict[str, Any]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    if stored["version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {stored['version']}; this code reads {FORMAT_VERSION}")
    return stored


def save(folder: Path, machine: str, device: str, name: str, case: dict[str, Any]) -> Path:
    """Adds or replaces one case in the machine's file, and keeps the others."""
    path = folder / f"{re.sub(r'[^a-z0-9]+', '-', machine.lower()).strip('-')}.json"
    cases = (read(path)["cases"] if path.exists() else {}) | {name: case}
    header = json.dumps({"version": FORMAT_VERSION, "machine": machine, "device": device})
    lines = [
        f"{json.dumps(key)}:{json.dumps(cases[key], separators=(',', ':'))}"
        for key in sorted(cases)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(
        header[:-1] + ', "cases": {\n' + ",\n".join(lines) + "\n}}\n", encoding="utf-8"
    )
    partial.replace(path)
    return path
