"""Turns the Cython modules that have changed into C. CMakeLists.txt runs this in every build.

Starting Cython takes longer than translating an average module, and collecting its garbage takes
almost as long. So it starts once, with the collector off, and forks for each module.
"""

import argparse
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import re
import runpy
import sys
import time
from pathlib import Path

DIRECTIVES = "boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False"


def is_current(output: Path) -> bool:
    try:
        _, *lines = Path(f"{output}.dep").read_text().splitlines()
        inputs = [re.sub(r"\\(.)", r"\1", line.strip(" \\")) for line in lines]
        return max(map(os.path.getmtime, [__file__, *inputs])) <= output.stat().st_mtime
    except (OSError, ValueError):
        return False


def translate(sources: Path, module: Path, output: Path) -> None:
    started = time.time()
    options = ["-3", "--depfile", "-I", sources, "-X", DIRECTIVES]
    sys.argv[1:] = map(str, [*options, module, "-o", output])
    dependencies = Path(f"{output}.dep")
    dependencies.unlink(missing_ok=True)
    try:
        runpy.run_module("cython", run_name="__main__")
    except BaseException:
        dependencies.unlink(missing_ok=True)
        raise
    os.utime(output, (started, started))  # so that an edit made meanwhile counts as newer


def translate_all(sources: Path, outputs: dict[Path, Path]) -> bool:
    gc.disable()
    for part in (
        "Main",
        "Pipeline",
        "ModuleNode",
        "ParseTreeTransforms",
        "Optimize",
        "FlowControl",
    ):
        importlib.import_module(f"Cython.Compiler.{part}")
    limit = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    forks = []
    for module, output in outputs.items():
        running = [fork.sentinel for fork in forks if fork.is_alive()]
        if len(running) >= max(limit, 1):
            ended = multiprocessing.connection.wait(running)
            next(fork for fork in forks if fork.sentinel in ended).join()
        forks.append(
            multiprocessing.get_context("fork").Process(
                target=translate, args=(sources, module, output)
            )
        )
        forks[-1].start()
    for fork in forks:
        fork.join()
    return all(fork.exitcode == 0 for fork in forks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="the folder that holds the package")
    parser.add_argument("generated", type=Path, help="where a/b.pyx becomes a_b.c")
    options = parser.parse_args()
    sources, generated = options.sources.absolute(), options.generated.absolute()
    generated.mkdir(parents=True, exist_ok=True)
    os.chdir(generated)  # which the lists of dependencies are relative to
    stale = {}
    for module in sorted(sources.rglob("*.pyx")):
        output = generated / "_".join(module.relative_to(sources).with_suffix(".c").parts)
        if not is_current(output):
            stale[module] = output
    if stale and not translate_all(sources, stale):
        sys.exit("Cython has failed")


if __name__ == "__main__":
    main()
