"""Finds the Slurm task that this process belongs to, from its ancestors in /proc.

``sbatch`` and ``srun`` pass on their caller's whole environment, so the variables alone cannot tell
a rank from a job that a rank has submitted.
"""

import itertools
import os

from ucomm._util import processes

_DAEMON_TITLE = b"slurmstepd: ["  # and then "JOB.STEP]"


def _own_task() -> tuple[int, bytes] | None:
    """The pid of the task that Slurm has started, and its slurmstepd's title; None if not found."""
    for child, parent in itertools.pairwise([os.getpid(), *processes.ancestors()]):
        if (title := processes.command_line(parent)).startswith(_DAEMON_TITLE):
            return child, title
    return None


def task_was_given(settings: dict[str, str]) -> bool:
    """Whether this process is part of a task that had these variables from its start."""
    task = _own_task() if "SLURM_JOB_ID" in os.environ else None
    return task is not None and bool(processes.was_started_with(task[0], settings))


def is_in_batch_script() -> bool:
    """Whether this process is part of a batch script, and not of a step that one has started."""
    if "SLURM_JOB_ID" not in os.environ:
        return False
    if task := _own_task():
        return b".batch]" in task[1]
    # From inside a container, only a step that cannot be this job's gives it away.
    step, job = (os.environ.get(f"SLURM_{each}_NUM_NODES", "") for each in ("STEP", "JOB"))
    is_plain = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_HET_SIZE" not in os.environ
    return is_plain and step.isdecimal() and job.isdecimal() and int(step) > int(job)
