import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | environment, text=True)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("fastmsa", "kernels"):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_a_wheel_built_from_the_sdist_runs_the_kernels(checkout, tmp_path):
    pytest.importorskip("build.env")
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, checkout, cwd=tmp_path)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fastmsa"]
    assert (site / "fastmsa" / "py.typed").exists()
    found = python("-c", "import fastmsa.kernels.attention as a; print(a.__file__)", cwd=site)
    assert Path(found.strip()).is_relative_to(site)
    report = python("-m", "fastmsa", "doctor", cwd=site)
    assert "exchange_attention, float32: ok" in report
    assert "The kernels agree with the reference" in report


def test_a_link_checked_out_as_text_still_imports(checkout):
    (checkout / "fastmsa" / "kernels").unlink()
    (checkout / "fastmsa" / "kernels").write_text("../kernels")
    found = python("-c", "import fastmsa.kernels.tiles as t; print(t.__file__)", cwd=checkout)
    assert Path(found.strip()).is_relative_to(checkout)
