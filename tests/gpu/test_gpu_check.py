"""scripts/gpu-check, rehearsed on the simulated driver, and the parts that a rehearsal skips."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.jobs import LIMIT, clean_environment

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def bench_is_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def rehearse(*arguments, **variables):
    """The exit status, the summary, and each stage's verdict in it."""
    done = subprocess.run(
        [ROOT / "scripts/gpu-check", "--rehearse", "--skip", "install", *arguments],
        env=clean_environment(UCOMM_PYTHON=sys.executable, **variables),
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    _, title, summary = done.stdout.partition("== summary of a rehearsal")
    assert title, done.stdout + done.stderr
    assert "µs" not in done.stdout
    stages = dict(re.findall(r"^(\w+) +(passed|FAILED|skipped)", summary, re.MULTILINE))
    return done.returncode, summary, stages


@pytest.mark.slow
def test_a_rehearsal_on_one_gpu_passes_and_shows_no_timing(tmp_path):
    one_test = ["--", "tests/gpu/test_launching.py", "-k", "every_device"]
    status, summary, stages = rehearse("--logs", tmp_path, *one_test, CUDA_VISIBLE_DEVICES="0")

    ran = ["machine", "train", "benchmark", "tests"]
    assert stages == {"install": "skipped"} | dict.fromkeys(ran, "passed"), summary
    assert status == 0
    measured = re.findall(r"^\| ([\w-]+).*\| right, not timed \|$", summary, re.MULTILINE)
    assert measured == ["ucomm", "copy", "mpi4py-staged"]
    assert re.findall(r"^Skipped (\S+): \w", summary, re.MULTILINE) == [
        "mpi4py-cuda",
        "gloo",
        "nccl",
    ]
    assert len(re.findall(r"^Target .*: not measured$", summary, re.MULTILINE)) == 2
    assert "(gpu and not simulator and not two_gpus)" in summary
    assert "cuda.staged_bytes" in (tmp_path / "train.log").read_text()


def test_the_check_goes_on_after_a_failing_stage():
    one_test = ["--", "tests/gpu/test_launching.py", "-k", "driver_that_does_not_load"]
    status, summary, stages = rehearse("--skip", "benchmark", *one_test, CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert [stages[name] for name in ("machine", "train", "tests")] == ["FAILED"] * 2 + ["passed"]
    assert "finds no GPU" in summary


def test_a_command_that_hangs_is_ended_with_its_children(state, eventually, monkeypatch):
    from bench.gpu import limited

    monkeypatch.setattr(limited, "GRACE_SECONDS", 1.1)
    command = ["sh", "-c", "trap '' INT; sleep 100 & echo $!; wait"]
    output, failure = limited.run(command, 1, os.environ)
    assert failure == "still running after 1 s"
    eventually(lambda: not state(output))
    assert limited.run(command, 0, os.environ).failure == "no time was left"


def test_installing_uses_what_is_there_and_the_wheels_alone(tmp_path):
    from bench.gpu import install

    files = {
        "carried.py": "import numpy",
        "carried-1.dist-info/METADATA": (
            "Metadata-Version: 2.1\nName: carried\nVersion: 1\nRequires-Dist: numpy\n"
        ),
        "carried-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "carried-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    folder = tmp_path / "environment"
    install.create(folder)

    assert install.pip_install(folder, tmp_path, "carried")
    assert not install.pip_install(folder, tmp_path, "cupy-cuda13x")
    assert not list(folder.glob("lib/*/site-packages/numpy"))
    code = (
        "import carried, sys; from cuda.bindings import nvrtc; nvrtc.nvrtcVersion(); "
        "print(carried.__file__.startswith(sys.prefix))"
    )
    assert subprocess.check_output([folder / "bin/python", "-c", code], timeout=LIMIT) == b"True\n"


@pytest.mark.parametrize(
    ("ucomm", "wrong", "verdicts"),
    [
        (4.0, set(), ["met (10.00 times)", "met (4.00 times)"]),
        (5.0, set(), ["MISSED (8.00 times)", "MISSED (5.00 times)"]),
        (4.0, {4096}, ["not measured"] * 2),
    ],
)
def test_the_targets_compare_medians_of_right_results(ucomm, wrong, verdicts):
    from bench.gpu.report import TARGET_BYTES, Result, targets

    seconds = {"ucomm": ucomm, "mpi4py-staged": 40.0, "copy": 1.0}
    results = {name: Result({TARGET_BYTES: [0.5, each, 99.0]}) for name, each in seconds.items()}
    results["ucomm"].wrong = wrong
    assert [line.partition(": ")[2] for line in targets(results)] == verdicts


def test_the_benchmark_notices_a_stale_result(tmp_path):
    from bench.gpu import libraries, memory, rank

    library = libraries.Copy(memory.Host(), tmp_path)
    library.allocate(100)
    assert rank.is_right(library, 100, seed=0)
    library.call = lambda: None
    assert not rank.is_right(library, 100, seed=1)
