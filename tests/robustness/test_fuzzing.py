"""Runs the `fuzz_*` modules where generated input can reach nothing: no network but loopback, and no writable files.

FUZZ_SCALE multiplies the number of examples.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.programs import require

HERE = Path(__file__).parent
SCALE = int(os.environ.get("FUZZ_SCALE", 1))


@pytest.mark.timeout(400 * SCALE)
@pytest.mark.parametrize("module", sorted(path.stem for path in HERE.glob("fuzz_*.py")))
def test_generated_input_causes_no_crash_hang_or_internal_error(module, tmp_path):
    walls = [require("bwrap", "bubblewrap"), "--unshare-net", "--unshare-pid", "--die-with-parent"]
    walls += ["--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/run", "--bind", tmp_path, tmp_path]
    caps = [require("prlimit", "util-linux"), f"--data={2 * 2**30}"]
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--timeout={300 * SCALE}"]
    done = subprocess.run(
        [*walls, "--chdir", tmp_path, *caps, *tests, HERE / f"{module}.py"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
