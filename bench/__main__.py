"""The command line of `bench/run`."""

import argparse
import json
import platform
import signal
import sys
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

from bench import peers, report
from bench.cases import CASES, Case, algorithm_cases
from bench.contenders import contenders, cores
from bench.driver import plan_heats, run_heats
from bench.results import Measurement


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bench/run", description="Time ucomm beside mpi4py.")
    add = parser.add_argument
    add("--cases", nargs="+", metavar="NAME", help="names, leading words (allreduce) or globs")
    add("--ranks", nargs="+", type=_positive, metavar="N", help="rank counts (default: 2 4)")
    add("--contenders", nargs="+", metavar="NAME", help="who runs (default: everyone)")
    add("--rounds", type=_positive, help="turns each (default: 4, or 1 with --algorithms)")
    add("--transport", choices=("shm", "tcp"), default="shm", help="tcp uses loopback")
    add("--algorithms", action="store_true", help="time ucomm alone with each algorithm forced")
    add("--json", type=Path, metavar="FILE", help="save every sample")
    add("--report", nargs="+", type=Path, metavar="FILE", help="pool saved samples; time nothing")
    add("--list", action="store_true", help="show the chosen cases and contenders, and stop")
    return parser


def _cases_on(ranks: int, options: argparse.Namespace) -> list[Case]:
    if options.algorithms:
        return algorithm_cases(ranks)
    # A rank count that the table lacks borrows the cases of 4 ranks.
    cases = [case for case in CASES if case.ranks == ranks] or [
        replace(case, ranks=ranks, target=None) for case in CASES if case.ranks == 4
    ]
    return [case for case in cases if options.transport == "shm" or case.method != "startup"]


def _choose_cases(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Case]:
    cases = [case for ranks in options.ranks or (2, 4) for case in _cases_on(ranks, options)]
    chosen: set[Case] = set()
    for pattern in options.cases or ["*"]:
        matching = {case for case in cases if fnmatchcase(f"{case.name}-", f"{pattern}-*")}
        if not matching:
            parser.error(f"no case matches {pattern!r}; --list shows them")
        chosen |= matching
    return [case for case in dict.fromkeys(cases) if case in chosen]


def _choose_names(
    parser: argparse.ArgumentParser, options: argparse.Namespace, cases: list[Case]
) -> list[str] | None:
    names: list[str] | None = options.contenders
    if options.algorithms:
        if names not in (None, ["ucomm"]):
            parser.error("--algorithms times ucomm alone")
        return ["ucomm"]
    known = {each.name for case in cases for each in contenders(options.transport, case.ranks)}
    if unknown := set(names or ()) - known:
        parser.error(f"no contender {min(unknown)!r} here; choose from {', '.join(sorted(known))}")
    return names


def _setup(transport: str, packages: list[str]) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    setup = {
        "CPU": cpu.strip("\t :") or platform.machine(),
        "cores": str(cores()),
        "transport": transport,
        "Python": platform.python_version(),
    }
    setup |= peers.versions(["ucomm-ucx", "libucx-cu12", "numpy"], sys.path)
    for package in packages:
        setup |= peers.versions(["mpi4py", package], peers.import_path(package))
    return setup


def _pool(
    parser: argparse.ArgumentParser, files: list[Path]
) -> tuple[dict[str, str], list[Measurement], list[str]]:
    setup: dict[str, str] = {}
    measurements, failures = [], []
    for file in files:
        try:
            saved = json.loads(file.read_text())
            measurements += [Measurement.from_json(json.dumps(m)) for m in saved["measurements"]]
            failures += saved["failures"]
            del saved["setup"]["rounds"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"--report: {file} is no file that --json wrote: {error}")
        for name, value in saved["setup"].items():
            if setup.setdefault(name, value) != value:
                parser.error(f"--report: {name} is {value} in {file}, but {setup[name]} before")
    return setup, measurements, failures


def _print(
    setup: dict[str, str], measurements: list[Measurement], failures: list[str], algorithms: bool
) -> int:
    print("; ".join(f"{name}: {value}" for name, value in setup.items()))
    if algorithms:
        print(report.algorithms(measurements))
    else:
        print(report.comparison(measurements, with_targets=setup["transport"] == "shm"))
    for failure in failures:
        print(f"- FAILED: {failure}")
    return 1 if failures else 0


def main() -> int:
    """Run the benchmark. A wrong result or a failed job fails it; a missed target does not."""
    parser = _parser()
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if options.report:
        return _print(*_pool(parser, options.report), options.algorithms)
    cases = _choose_cases(parser, options)
    heats = plan_heats(cases, options.transport, _choose_names(parser, options, cases))
    if options.list:
        for heat in heats:
            print(f"{heat.cases[0].ranks} ranks:", *(each.name for each in heat.contenders))
            print(*(f"  {case.name}" for case in heat.cases), sep="\n")
        return 0

    # Jobs have sessions of their own, so they end with us only if we unwind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    packages = sorted({each.package for heat in heats for each in heat.contenders if each.package})
    for package in peers.OURS, *packages:
        peers.install(package)
    rounds = options.rounds or (1 if options.algorithms else 4)
    measurements, failures = run_heats(heats, rounds, options.algorithms)
    measurements.sort(key=lambda each: cases.index(each.case))

    setup = _setup(options.transport, packages) | {"rounds": str(rounds)}
    if options.json:
        records = [asdict(each) for each in measurements]
        saved = {"setup": setup, "measurements": records, "failures": failures}
        options.json.write_text(json.dumps(saved, indent=1) + "\n")
    return _print(setup, measurements, failures, options.algorithms)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
