"""The launcher on Windows, which has no exec."""

import os
import subprocess
import sys

import pytest

from scripts.support.checkout import ROOT

pytestmark = pytest.mark.skipif(os.name == "nt", reason="signals its parent")

# In a process of its own, since it is sent a signal.
LAUNCHER = """
import os, signal, sys, types
from scripts.support import checkout
signal.signal(signal.SIGINT, signal.default_int_handler)
checkout.os = types.SimpleNamespace(name="nt", environ={}, pathsep=";")
checkout._prepare = lambda extras: sys.executable
checkout.launch("server", extras=[])
"""


def test_ctrl_c_is_left_to_the_server(tmp_path):
    code = "import os, signal, sys, time; os.kill(os.getppid(), signal.SIGINT); time.sleep(0.3); sys.exit(7)"
    (tmp_path / "server.py").write_text(code)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run([sys.executable, "-c", LAUNCHER], cwd=tmp_path, env=env).returncode == 7
