"""When the frameworks' defaults are left alone. The real ones train in test_torch_variables.py."""

import pytest

ACCELERATE = """
from types import SimpleNamespace

class PartialState:
    _shared_state, initialized, default_device = {}, False, SimpleNamespace(type="cpu")

    def __init__(self, cpu=False):
        self._shared_state["distributed_type"] = "MULTI_CPU" if cpu else "NO"
"""
TRAIN = """
import sys, types
from ucomm.bootstrap.wireup import frameworks

sys.modules["torch.distributed"] = types.SimpleNamespace(is_initialized=lambda: False)
frameworks.adjust_defaults()
import lightning_fabric.accelerators.cpu  # a release that lacks what is adjusted
from accelerate.state import PartialState

print(PartialState()._shared_state["distributed_type"])
"""
FILES = {
    "accelerate/__init__.py": "",
    "accelerate/state.py": ACCELERATE,
    "lightning_fabric/__init__.py": "",
    "lightning_fabric/accelerators/cpu.py": "",
    "train.py": TRAIN,
    "parent.py": "import subprocess, sys; subprocess.check_call([sys.executable, 'train.py'])",
}


@pytest.mark.parametrize(
    ("script", "allowed", "warning"),
    [
        ("train.py", "train.py", ""),
        ("parent.py", "", "train.py runs as a job of one on each"),
    ],
    ids=["a sweep", "children"],
)
def test_copies_are_reported_unless_they_are_wanted(start, tmp_path, script, allowed, warning):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    variables = {"UCOMM_ALLOW_MPI_IN": allowed}
    job = start("-m", "ucomm.run", "-n", 2, script, cwd=tmp_path, env=variables).finish()
    assert (job.returncode, job.out.split()) == (0, ["NO", "NO"]), job.err
    assert warning in job.err and bool(job.err) == bool(warning)
