"""Turns the Cython modules that have changed into C. CMakeLists.txt runs this in every build.

Starting Cython takes longer than translating an average module, and collecting its garbage takes
almost as long. So it starts once, with the collector off, and forks for each module.

Beside each C file lie the fingerprints of what it was made from. They name no absolute path and no
time, so a build of another checkout, or for another Python, can start from a copy of the folder.
"""

import argparse
import gc
import hashlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import Cython

DIRECTIVES = "boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False"
# Cython's support code, which every module would otherwise compile and load a copy of
SHARED_MODULE = "ucomm._util.cython_shared"


def fingerprints(sources: Path) -> dict[str, str]:
    """Of everything that a translation may depend on. Cython's version covers its declarations."""
    files = {str(path.relative_to(sources)): path for path in sources.rglob("*.p[xy][dx]")}
    files["script"] = Path(__file__)
    digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    return digests | {"Cython": Cython.__version__}


def is_current(output: Path, present: dict[str, str]) -> bool:
    try:
        used = json.loads(output.with_suffix(".json").read_text())
    except (OSError, ValueError):
        return False
    return output.exists() and all(present.get(name) == used[name] for name in used)


def translate(sources: Path, module: Path, output: Path, present: dict[str, str]) -> None:
    record = output.with_suffix(".json")
    record.unlink(missing_ok=True)
    output.unlink(missing_ok=True)  # Cython would refuse to replace a damaged one
    options = ["-3", "-I", sources, "-X", DIRECTIVES, "--shared", SHARED_MODULE]
    sys.argv[1:] = map(str, [*options, module, "-o", output])
    runpy.run_module("cython", run_name="__main__")
    # Cython's --depfile would miss the .pxd files that `from package cimport module` reads.
    cimported = re.findall(r'Module declarations from "([\w.]+)"', output.read_text())
    inputs = [f"{name.replace('.', '/')}.pxd" for name in cimported]
    used = ["script", "Cython", str(module.relative_to(sources)), *(present.keys() & inputs)]
    record.write_text(json.dumps({name: present[name] for name in used}))


def write_shared_module(output: Path, present: dict[str, str]) -> None:
    """Cython takes the module's name from that of the file."""
    named = output.with_name(f"{SHARED_MODULE.rpartition('.')[2]}.c")
    subprocess.run([sys.executable, "-m", "cython", "--generate-shared", named], check=True)
    named.replace(output)
    used = {name: present[name] for name in ("script", "Cython")}
    output.with_suffix(".json").write_text(json.dumps(used))


def translate_all(sources: Path, outputs: dict[Path, Path], present: dict[str, str]) -> bool:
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
                target=translate, args=(sources, module, output, present)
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
    sources, generated = options.sources.resolve(), options.generated.resolve()
    present = fingerprints(sources)  # before translating, so that an edit made meanwhile counts
    generated.mkdir(parents=True, exist_ok=True)
    shared = generated / f"{SHARED_MODULE.replace('.', '_')}.c"
    if not is_current(shared, present):
        write_shared_module(shared, present)
    stale = {}
    for module in sorted(sources.rglob("*.pyx")):
        output = generated / "_".join(module.relative_to(sources).with_suffix(".c").parts)
        if not is_current(output, present):
            stale[module] = output
    if stale and not translate_all(sources, stale, present):
        sys.exit("Cython has failed")


if __name__ == "__main__":
    main()
