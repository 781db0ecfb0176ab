"""The build translates a module again exactly when the text that it was made from has changed."""

import shutil
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "cythonize.py"
MARK = "/* kept */"


@pytest.mark.slow
def test_only_changed_modules_are_translated_in_another_checkout(start, tmp_path):
    first, second = tmp_path / "first", tmp_path / "the second"
    (first / "src").mkdir(parents=True)
    (first / "src/limits.pxd").write_text("cdef enum:\n    LIMIT = 1234\n")
    (first / "src/user.pyx").write_text("from limits cimport LIMIT\nlimit = LIMIT\n")
    (first / "src/other.pyx").write_text("value = 1\n")
    start(SCRIPT, first / "src", first / "out").succeed()

    shutil.copytree(first, second, copy_function=shutil.copy)
    shutil.rmtree(first)
    for name in "user.c", "other.c":
        (second / "out" / name).write_text(MARK)
    for limit in 5678, 9012:  # the second time, the record was made in a path with a space
        (second / "src/limits.pxd").write_text(f"cdef enum:\n    LIMIT = {limit}\n")
        start(SCRIPT, second / "src", second / "out").succeed()
        assert f"= {limit:#X}".replace("X", "x", 1) in (second / "out/user.c").read_text()
        assert (second / "out/other.c").read_text() == MARK

    (second / "src/other.pyx").write_text("value = (\n")
    for _ in range(2):  # a failure is not remembered as a success
        assert start(SCRIPT, second / "src", second / "out").finish().returncode == 1


@pytest.mark.slow
def test_declarations_count_however_they_are_cimported(start, tmp_path):
    package = tmp_path / "src/package"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "middle.pxd").write_text("from package.limits cimport LIMIT\n")
    (package / "user.pyx").write_text("from package cimport middle\nlimit = middle.LIMIT\n")
    for limit in 0x1234, 0x5678:
        (package / "limits.pxd").write_text(f"cdef enum:\n    LIMIT = {limit}\n")
        start(SCRIPT, tmp_path / "src", tmp_path / "out").succeed()
        assert f"= {limit:#x}" in (tmp_path / "out/package_user.c").read_text()
