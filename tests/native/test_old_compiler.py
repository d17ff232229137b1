"""Building with a compiler that lacks some instruction sets."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import KERNELS

# It refuses two sets' flags. Optimising would only make the test slow.
COMPILER = """#!/bin/sh
case "$*" in *-mavx512vnni* | *-mavxvnni*) exit 1 ;; esac
exec gcc "$@" -O0
"""
PROGRAM = "from harness_backends.native import kernel_sets; print(*kernel_sets())"


@pytest.mark.needs_c
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("gcc"), reason="needs x86-64 and gcc"
)
@pytest.mark.lengthy
def test_only_the_kernel_sets_that_need_them_are_lost(tmp_path):
    pytest.importorskip("setuptools")
    compiler, built = tmp_path / "cc", tmp_path / "lib"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    build = subprocess.run(
        [sys.executable, "setup.py", "build", "--build-lib", built, "--build-temp", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CC": str(compiler)},
        capture_output=True,
        text=True,
    )
    assert build.returncode == 0, build.stderr
    assert "The avx_vnni kernels need a newer compiler" in build.stdout + build.stderr
    found = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=built, text=True)
    lost = {"avx_vnni", "avx512_vnni", "avx512_bf16"}
    assert found.split() == [name for name in KERNELS if name not in lost]
