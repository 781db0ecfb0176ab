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
    from bench.gpu.contenders import CONTENDERS

    one_test = ["--", "tests/gpu/test_launching.py", "-k", "every_device"]
    status, summary, stages = rehearse("--logs", tmp_path, *one_test, CUDA_VISIBLE_DEVICES="0")

    ran = ["machine", "driver", "train", "benchmark", "tests"]
    assert stages == {"install": "skipped"} | dict.fromkeys(ran, "passed"), summary
    assert status == 0
    cells = re.findall(r"^\| ([^|(]+) .*\| right, not timed \|$", summary, re.MULTILINE)
    skipped = re.findall(r"^Skipped ([^:]+): \w", summary, re.MULTILINE)
    assert skipped == [*CONTENDERS["ddp"], "mpi4py-cuda", "gloo", "nccl"]
    rows = [row for rows in CONTENDERS.values() for row in rows]
    assert sorted(cells + skipped) == sorted(rows)
    assert len(re.findall(r"^Target .*: not measured$", summary, re.MULTILINE)) == 7
    assert "(gpu and not simulator and not two_gpus)" in summary
    assert "allreduce.nccl" in (tmp_path / "train.log").read_text()


@pytest.mark.lengthy
def test_the_check_goes_on_after_a_failing_stage():
    one_test = ["--", "tests/gpu/test_launching.py", "-k", "driver_that_does_not_load"]
    status, summary, stages = rehearse(
        "--skip=benchmark", "--skip=driver", *one_test, CUDA_VISIBLE_DEVICES=""
    )
    assert status == 1
    assert [stages[name] for name in ("machine", "train", "tests")] == ["FAILED"] * 2 + ["passed"]
    assert "finds no GPU" in summary


@pytest.mark.lengthy
def test_a_command_that_hangs_is_ended_with_its_children(state, eventually, monkeypatch):
    from bench.gpu import limited

    monkeypatch.setattr(limited, "GRACE_SECONDS", 1.1)
    command = ["sh", "-c", "trap '' INT; sleep 100 & echo $!; wait"]
    output, failure = limited.run(command, 1, os.environ)
    assert failure == "still running after 1 s"
    eventually(lambda: not state(output))
    assert limited.run(command, 0, os.environ).failure == "no time was left"


def test_commands_that_run_at_once_each_have_their_outcome():
    from bench.gpu import limited

    commands = [["sh", "-c", "echo first; exit 3"], ["echo", "second"]]
    outcomes = limited.run_at_once(commands, LIMIT, os.environ)
    assert outcomes == [("first\n", "exit status 3"), ("second\n", "")]


@pytest.mark.lengthy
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
    ("microseconds", "wrong", "verdicts"),
    [
        (179, set(), ["met (179.0 µs)", "met (4.0 µs)"]),
        (181, set(), ["MISSED (181.0 µs)", "MISSED (6.0 µs)"]),
        (179, {4096}, ["not measured"] * 2),
    ],
)
def test_the_targets_take_medians_of_right_results(microseconds, wrong, verdicts):
    from bench.gpu import report

    def result(nbytes, median):
        return report.Result({nbytes: [1e-6, 1e-6 * median, 99.0]}, wrong)

    results = {
        report.BACK_TO_BACK: result(64 << 20, microseconds),
        report.OVER_NCCL: result(4096, microseconds),
        report.BARE_NCCL: result(4096, 175),
    }
    lines = [line.partition(": ")[2] for line in report.targets(results)]
    assert [lines.pop(2), lines.pop()] == verdicts
    assert lines == ["not measured"] * 5


def test_the_benchmark_notices_a_stale_result(tmp_path):
    from bench.gpu import libraries, memory

    library = libraries.Copy(memory.Host(), tmp_path)
    library.allocate(100)
    assert library.is_right(100, seed=0)
    library.call = lambda: None
    assert not library.is_right(100, seed=1)


def test_a_driver_that_answers_otherwise_is_reported():
    from bench.gpu.driver_answers import ASSUMED, UNASKED, differences

    answers = ASSUMED | {"closes that three opens allow": "1", "a time": "5 µs"}
    answers["pool memory can be exported"] = UNASKED
    del answers["freed memory has a buffer id"]
    assert differences(answers) == [
        "Differs, closes that three opens allow: 1; the simulator: 3",
        "Differs, freed memory has a buffer id: no answer; the simulator: no",
    ]


def test_each_test_file_runs_once_and_none_beside_one_that_measures_free_memory(tmp_path):
    from bench.gpu.running_tests import rounds

    for size, name in enumerate("abc"):
        (tmp_path / f"test_{name}.py").write_text("#" * size)
    (tmp_path / "test_memory.py").write_text("Device().mem_info")
    names = [[[file.stem[5:] for file in files] for files in each] for each in rounds(tmp_path, 2)]
    assert names == [[["c", "a"], ["b"]], [["memory"]]]
