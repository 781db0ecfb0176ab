"""The launcher's command line, and what it gives to its ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ucomm
from ucomm.bootstrap.launcher import cpu_binding
from ucomm.run import main

CPUS = sorted(os.sched_getaffinity(0))
SHOW_CPUS = "print(sorted(os.sched_getaffinity(0))); sys.stdin.read()"


def test_more_ranks_than_cores_share_a_private_store_on_loopback(launch):
    code = """
        with connect() as store:
            store.set(str(rank), b"%d" % (rank * 10))
            print(rank, size, store.get(str((rank + 1) % size)).decode())
        assert store.address.startswith("127.0.0.1:") and len(store.token) >= 32
        try:
            type(store)(store.address, "wrong")
        except Exception as error:
            assert "refused the token" in str(error)
        else:
            sys.exit("admitted")
        meet()
    """
    done = launch(7, code).finish()
    assert (done.returncode, done.err) == (0, "")
    assert sorted(done.out.splitlines()) == [f"{r} 7 {(r + 1) % 7 * 10}" for r in range(7)]


@pytest.mark.parametrize("form", ["script", "module", "code", "dashes", "attached"])
def test_arguments_after_the_program_belong_to_it(start, tmp_path, form):
    code = "import sys; print(__name__, sys.argv[1:])"
    (tmp_path / "show.py").write_text(code)
    program = {
        "script": ["show.py"],
        "module": ["-m", "show"],
        "code": ["-c", code],
        "dashes": ["--", "show.py"],
        "attached": ["-mshow"],
    }[form]
    arguments = ["-n", "5", "--help", "a b", "", "--", "-c", "--bind"]
    done = start("-m", "ucomm.run", "-n2", "--bind=none", *program, *arguments, cwd=tmp_path)
    assert done.finish().out == f"__main__ {arguments}\n" * 2


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("", "number of ranks"),
        ("-n", "-n needs a value"),
        ("-n 0 -c 1", "not '0'"),
        ("-n two -c 1", "not 'two'"),
        ("-n 99999999 -c 1", "not '99999999'"),
        ("-n 2", "give a script"),
        ("-n 2 -m", "-m needs a value"),
        ("-n 2 absent.py", "no script 'absent.py'"),
        ("-n 2 timeit", "write -m timeit"),
        ("-n 2 -O true", "-O is Python's option"),
        ("-n 2 --mpi4py -I -c 1", "started with -I"),
        ("-n 2 --mpi4py -Ec 1", "started with -E"),
        ("-n 2 --bind socket -c 1", "auto, core, none"),
        ("-n 2 --grace nan -c 1", "not 'nan'"),
        ("-n 2 --lable -c 1", "unknown option '--lable'"),
        ("-n 2 --lab -c 1", "unknown option '--lab'"),
        ("-n 2 --label=1 -c 1", "--label"),
        ("-n 2 --", "give a script"),
        ("-n 2 --trace -c 1", "--trace needs a value"),
    ],
)
def test_a_bad_command_line_is_explained(capfd, line, text):
    assert main(line.split()) == 2
    assert text in capfd.readouterr().err


@pytest.mark.parametrize("options", ["-np 2 -OO -X utf8 -Werror -m", "--np=2 -Xutf8 -W error -OOm"])
def test_pythons_options_are_passed_on(start, tmp_path, options):
    code = "import sys; print(sys.flags.optimize, sys._xoptions, sys.warnoptions, sys.argv[1:])"
    (tmp_path / "show.py").write_text(code)
    job = start("-m", "ucomm.run", *options.split(), "show", "-B", cwd=tmp_path)
    assert job.succeed() == "2 {'utf8': True} ['error'] ['-B']\n" * 2


@pytest.mark.lengthy
def test_ranks_may_be_executables_but_a_python_script_gets_this_python(start, tmp_path):
    code = "import ucomm; print(ucomm.world().size)"
    (tmp_path / "wrapper").write_text(f'#!/bin/sh\n"{sys.executable}" -c "$1"\n')
    (tmp_path / "tool").write_text(f"#!/absent/python\n{code}")
    (tmp_path / "echo").mkdir()
    for name in ("wrapper", "tool"):
        (tmp_path / name).chmod(0o755)
    for program in ([sys.executable, "-c", code], ["./wrapper", code], ["tool"], ["echo", "2"]):
        assert start("-m", "ucomm.run", "-n", 2, *program, cwd=tmp_path).succeed() == "2\n2\n"


def test_a_shell_script_needs_no_first_line(start, tmp_path):
    for name, text in {"job": "echo $1 $UCOMM_SIZE", "job.sh": "pwd", "tool": "print(7)"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    for line, output in {
        "ucomm.run -n 1 ./job a": "a 1",
        "ucomm.run -n 1 job.sh": tmp_path,
        "ucomm.run -n 1 tool": 7,
        "ucomm mpiexec -n 1 ./job a": "a 1",
    }.items():
        assert start("-m", *line.split(), cwd=tmp_path).succeed() == f"{output}\n"
    (tmp_path / "job.sh").chmod(0o644)
    refused = start("-m", "ucomm.run", "-n", 1, "job.sh", cwd=tmp_path).finish()
    assert refused.returncode == 2 and "chmod +x" in refused.err


def test_a_python_script_with_a_typo_is_not_given_to_a_shell(start, tmp_path):
    (tmp_path / "train").write_text("from sys import argv\nargv > kept\nprint(argv")
    (tmp_path / "train").chmod(0o755)
    job = start("-m", "ucomm.run", "-n", 1, "train", cwd=tmp_path).finish()
    assert "SyntaxError" in job.err and not (tmp_path / "kept").exists()


def test_help_lists_the_options(capfd):
    assert main(["--help"]) == 0
    assert {"-n", "--label", "--bind", "--grace"} <= set(capfd.readouterr().out.split())


def test_too_few_descriptors_are_explained_and_a_soft_limit_is_raised(launch):
    def limited(flag):
        return launch(8, "", before=["sh", "-c", f'ulimit {flag} 20; exec "$@"', "sh"]).finish()

    assert limited("-Sn").returncode == 0
    done = limited("-n")
    assert done.returncode == 1
    assert "cannot run 8 ranks" in done.err and "ulimit -n" in done.err


def test_the_launcher_and_the_store_load_only_a_light_part_of_the_standard_library(start):
    code = f"""if True:
        import sys
        sys.path.append({str(Path(ucomm.__file__).parents[1])!r})
        before = set(sys.modules)
        import ucomm.run
        assert ucomm.run.main(["-n", "2"]) == 2  # parses, and finds no program
        print(*set(sys.modules) - before)
        import ucomm.bootstrap.store.server
        print(*set(sys.modules) - before)
        import ucomm.bootstrap.wireup.environment, ucomm.bootstrap.store.client
        import ucomm.bootstrap.store.daemon
        print(*{{name.partition(".")[0] for name in set(sys.modules) - before}})
        print(*sys.stdlib_module_names, "ucomm")
    """
    done = start("-S", "-c", code).finish()  # other packages' start-up hooks would hide imports
    launcher, server, everything, allowed = (set(line.split()) for line in done.out.splitlines())
    assert everything <= allowed
    assert not everything & {"asyncio", "dataclasses", "logging", "subprocess"}
    assert not server & {"json", "shutil", "threading", "typing"}
    assert not launcher & {"hashlib", "socket"}


def test_threads_are_divided_unless_the_user_set_them(launch):
    code = "print(os.environ['OMP_NUM_THREADS'], os.environ.get('OPENBLAS_NUM_THREADS'))"
    threads, _ = launch(2, code).finish().out.split()[:2]
    assert 1 <= int(threads) <= max(len(CPUS) // 2, 1)
    env = {"OMP_NUM_THREADS": "5", "OPENBLAS_NUM_THREADS": "3"}
    assert launch(2, code, env=env).finish().out == "5 3\n" * 2


@pytest.mark.parametrize(
    ("size", "quota", "threads"),
    [(4, "", 4), (3, "max 100000", 5), (40, "", 1), (2, "400000 100000", 2), (2, "50 100", 1)],
)
def test_threads_follow_physical_cores_and_the_cpu_quota(size, quota, threads):
    assert cpu_binding.threads_per_rank([[n, n + 16] for n in range(16)], size, quota) == threads


@pytest.mark.parametrize(
    ("size", "shares"),
    [
        (2, [[0, 4, 1, 5], [2, 6, 3]]),
        (4, [[0, 4], [1, 5], [2, 6], [3]]),
        (5, [[0], [4], [1, 5], [2, 6], [3]]),
        (7, [[0], [4], [1], [5], [2], [6], [3]]),
        (9, [[0], [1], [2], [3], [4], [5], [6], [0], [1]]),
    ],
)
def test_ranks_get_whole_cores_before_they_share_one(size, shares):
    assert cpu_binding.divide([[0, 4], [1, 5], [2, 6], [3]], size) == shares


@pytest.fixture
def placed(launch):
    """Start a job on two CPUs; return it and its ranks' CPUs. Only these jobs see its claims."""
    launcher = (
        f"import os, sys; os.sched_setaffinity(0, {CPUS[:2]}); import ucomm.run; "
        f"ucomm.bootstrap.launcher.cpu_binding.RESERVATION_PREFIX = 'test/{os.urandom(8).hex()}/'; "
        "sys.exit(ucomm.run.main())"
    )

    def placed(size, *flags):
        job = launch(size, SHOW_CPUS, *flags, launcher=("-c", launcher))
        return job, sorted(map(json.loads, job.read_until(b"\n", size).splitlines()))

    return placed


def test_only_the_first_of_two_jobs_binds_and_its_claim_ends_with_it(placed):
    apart = [CPUS[:1], CPUS[:2][-1:]]
    first, cpus = placed(2)
    assert cpus == apart
    assert placed(2)[1] == [CPUS[:2]] * 2
    assert placed(2, "--bind", "core")[1] == apart
    first.finish()
    assert placed(2)[1] == apart


def test_binding_is_left_out_on_request_or_when_cores_are_too_few(placed):
    assert placed(2, "--bind", "none")[1] == [CPUS[:2]] * 2
    assert placed(3)[1] == [CPUS[:2]] * 3
    assert placed(3, "--bind", "core")[1] == [CPUS[:1], CPUS[:1], CPUS[:2][-1:]]


def test_closed_standard_files_do_no_harm(launch):
    closed = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
    code = "print('lost'); print(repr(sys.stdin.read()), file=sys.stderr)"
    done = launch(2, code, before=closed, stdin=subprocess.DEVNULL).finish()
    assert (done.returncode, done.err) == (0, "''\n" * 2)
