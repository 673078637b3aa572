"""tests/gpu on fake CUDA devices. Those must be there before torch is imported, so each part has a process."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import mostly_long

PARTS = {
    "simulated": ["tests/gpu", "--ignore", "tests/gpu/test_ranks.py", "--ignore", "tests/gpu/test_planning.py"],
    "planning": ["tests/gpu/test_planning.py"],
    "ranks": ["tests/gpu/test_ranks.py"],
}


@pytest.mark.skipif(not shutil.which("c++"), reason="fake CUDA needs a C++ compiler, and `c++` is not on the PATH")
@pytest.mark.parametrize("part", mostly_long(PARTS, "simulated", "ranks"))
def test_the_gpu_tests_pass_on_fake_cuda(part, request):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--confcutdir", "tests/gpu", *PARTS[part]]
    env = os.environ | {"HP_TEST_DEVICE": "fake"}
    done = subprocess.run(command, cwd=request.config.rootpath, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
