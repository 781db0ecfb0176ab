"""How the launcher carries its ranks' input and output."""

import os
import random
import subprocess
import time

import pytest


@pytest.mark.lengthy
def test_lines_written_in_pieces_stay_whole_and_a_traceback_stays_together(launch):
    code = """
        def fail(depth):
            return fail_deeper(depth - 1) if depth else 1 / 0
        def fail_deeper(depth):
            return fail(depth)
        meet()
        for line in range(500):
            for piece in (f"{rank} {line} ", *[str(rank) * 700] * 8, "\\n"):
                sys.stdout.write(piece)
        meet()
        if rank == 2:
            fail(20)
        while True:
            print("noise", file=sys.stderr)
            time.sleep(0.0005)
    """
    done = launch(4, code, "--label", stderr=subprocess.STDOUT).finish()
    lines = done.out.splitlines()
    for rank in range(4):
        expected = [f"[{rank}] {rank} {line} {str(rank) * 5600}" for line in range(500)]
        assert [line for line in lines if line.startswith(f"[{rank}] {rank} ")] == expected
    first = lines.index("[2] Traceback (most recent call last):")
    last = lines.index("[2] ZeroDivisionError: division by zero")
    assert last - first > 80
    assert all(line.startswith("[2] ") for line in lines[first:last])


def test_huge_lines_stay_whole_behind_a_slow_reader(launch):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    job = launch(3, "meet(); print(str(rank) * 3_000_000)", stdout=writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        output = pipe.read(1)
        time.sleep(0.3)
        output += pipe.read()
    assert sorted(output.split()) == [b"%d" % rank * 3_000_000 for rank in range(3)]
    assert job.finish().returncode == 0


def test_bytes_pass_unchanged_in_both_directions(launch):
    data = random.Random(0).randbytes(1 << 20) + b"no newline"
    code = "sys.stdout.buffer.write(sys.stdin.buffer.read()); print(rank, file=sys.stderr)"
    done = launch(3, code).finish(data)
    assert done.out.encode("latin-1") == data
    assert sorted(done.err.split()) == ["0", "1", "2"]


def test_last_lines_without_a_newline_do_not_run_together(launch):
    done = launch(3, "print('rank', rank, end='')", "--label").finish()
    assert sorted(done.out.split("\n")) == [f"[{rank}] rank {rank}" for rank in range(3)]


def test_output_and_errors_keep_their_order_in_one_file(launch):
    code = "for n in range(200): print(n, file=(sys.stdout, sys.stderr)[n % 2])"
    done = launch(1, code, stderr=subprocess.STDOUT).finish()
    assert done.out.split() == [str(n) for n in range(200)]


def test_a_prompt_shows_and_only_rank_0_reads(launch):
    code = """
        if rank == 1:
            print("rank 1 read", repr(sys.stdin.read()))
        meet()
        if rank == 0:
            print("hello", input("name? "))
    """
    job = launch(2, code)
    assert job.read_until(b"name? ") == b"rank 1 read ''\nname? "
    assert job.finish(b"Ada\n").out == "hello Ada\n"


UNFINISHED_LINE = """
    store = connect()
    meet()  # the others wait for a line only so long, and that must not be spent on starting
    if rank == 0:
        print("working...", end="")
        input()
        store.set("shown", b"")
        store.get("printed")
        {}
        print("done")
    else:
        store.get("shown")
        print("other")
        store.set("printed", b"")
"""


def test_other_ranks_wait_for_a_line_that_is_on_show(launch):
    job = launch(2, UNFINISHED_LINE.format("time.sleep(0.1)"))
    job.read_until(b"working...")
    assert job.finish(b"\n").out == "done\nother\n"


@pytest.mark.lengthy
def test_a_line_that_never_ends_does_not_silence_the_others(launch):
    job = launch(2, UNFINISHED_LINE.format("input()"), "--label")
    job.read_until(b"[0] working...")
    os.write(job.stdin.fileno(), b"\n")
    assert job.read_until(b"other\n") == b"\n[1] other\n"
    assert job.finish(b"\n").out == "[0] done\n"


def test_a_reader_that_leaves_ends_the_job_quietly(launch, state):
    job = launch(2, "while True: print(os.getpid())")
    pid = job.read_until(b"\n")
    job.stdout.close()
    assert (job.wait(60), job.stderr.read(), state(pid)) == (141, b"", None)


def test_output_that_cannot_be_written_is_a_failure(launch):
    with open("/dev/full", "wb") as full:
        done = launch(1, "print('result')", stdout=full).finish()
    assert done.returncode == 1
    assert "cannot write the job's output" in done.err
