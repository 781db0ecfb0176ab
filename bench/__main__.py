"""The command line of `bench/run`."""

import argparse
import platform
import signal
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from bench import peers, perftest, report, saved, summary, sweep, whole_jobs
from bench.cases import CASES, SCALING_CASES, Case, algorithm_cases, example_cases
from bench.contenders import contenders, cores
from bench.driver import Heat, plan_heats, run_heats
from bench.jobs import JobFailed
from bench.measure import Settings
from bench.saved import Run

ROUNDS = {"cases": 4, "algorithms": 1, "sweep": 1, "programs": 2}
SAMPLE_SECONDS, SWEEP_SAMPLE_SECONDS = 0.012, 0.003


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bench/run", description="Time ucomm beside mpi4py.", allow_abbrev=False
    )
    add = parser.add_argument
    suites = parser.add_mutually_exclusive_group()
    for suite, text in {
        "sweep": "every operation, on 2, 3 and 4 ranks and both transports",
        "programs": "the examples whole, and the scaling cases",
        "algorithms": "time ucomm alone with each algorithm forced",
    }.items():
        suites.add_argument(
            f"--{suite}", dest="suite", action="store_const", const=suite, help=text
        )
    parser.set_defaults(suite="cases")
    add("--cases", nargs="+", metavar="NAME", help="names, leading words (allreduce) or globs")
    add("--ranks", nargs="+", type=_positive, metavar="N", help="rank counts (default: 2 4)")
    add("--contenders", nargs="+", metavar="NAME", help="who runs (default: everyone)")
    add("--rounds", type=_positive, help="jobs each (default: 4; --programs 2; otherwise 1)")
    add("--transport", nargs="+", choices=("shm", "tcp"), help="tcp uses loopback (default: shm)")
    add("--json", type=Path, metavar="FILE", help="save every sample")
    add("--csv", type=Path, metavar="FILE", help="save the medians")
    add("--plot", type=Path, metavar="FILE", help="draw the sweep, as SVG or PNG")
    add("--report", nargs="+", type=Path, metavar="FILE", help="pool saved results; time nothing")
    add("--brief", action="store_true", help="leave out the tables of every case")
    add("--download", type=Path, metavar="DIR", help="save the wheels that the run needs, and stop")
    add("--wheels", type=Path, metavar="DIR", help="install from this folder alone, offline")
    add("--list", action="store_true", help="show the chosen cases and contenders, and stop")
    return parser


def _cases_on(ranks: int, transport: str, suite: str) -> list[Case]:
    if suite == "algorithms":
        return algorithm_cases(ranks)
    if suite == "sweep":
        return sweep.sweep_cases(ranks, transport)
    if suite == "programs":
        return [*(SCALING_CASES if ranks == 2 else []), *example_cases(ranks)]
    # A rank count that the table lacks borrows the cases of 4 ranks.
    cases = [case for case in CASES if case.ranks == ranks] or [
        replace(case, ranks=ranks, target=None) for case in CASES if case.ranks == 4
    ]
    return [case for case in cases if transport == "shm" or case.method != "startup"]


def _choose_cases(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Case]:
    swept = options.suite == "sweep"
    if swept and not set(options.ranks or ()) <= set(sweep.RANKS):
        parser.error("the sweep runs on 2, 3 and 4 ranks")
    cases = [
        replace(case, transport=transport)
        for transport in options.transport or (("shm", "tcp") if swept else ("shm",))
        for ranks in options.ranks or (sweep.RANKS if swept else (2, 4))
        for case in _cases_on(ranks, transport, options.suite)
    ]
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
    if options.suite == "algorithms":
        if names not in (None, ["ucomm"]):
            parser.error("--algorithms times ucomm alone")
        return ["ucomm"]
    known = {each.name for case in cases for each in contenders(case.transport, case.ranks)}
    if unknown := set(names or ()) - known:
        parser.error(f"no contender {min(unknown)!r} here; choose from {', '.join(sorted(known))}")
    return names


def _setup(packages: list[str]) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    setup = {
        "CPU": cpu.strip("\t :") or platform.machine(),
        "cores": str(cores()),
        "Python": platform.python_version(),
    }
    setup |= peers.versions(["ucomm-ucx", "libucx-cu12", "numpy"], sys.path)
    for package in packages:
        if package == peers.CONDA:
            setup |= peers.conda_versions()
        else:
            setup |= peers.versions(["mpi4py", package], peers.import_path(package))
    return setup


def _packages(heats: list[Heat]) -> list[str]:
    """The MPI libraries that the heats' peers use."""
    return sorted({each.package for heat in heats for each in heat.contenders if each.package})


def _helpers(heats: list[Heat]) -> list[str]:
    return [peers.DIGITS] if any(heat.cases[0].operation == "train" for heat in heats) else []


def _prepare(heats: list[Heat], wheels: Path | None, notes: list[str]) -> list[Heat]:
    """Install the contenders, and leave out the peers that cannot be had."""
    obstacles = {package: peers.obstacle(package, wheels) for package in _packages(heats)}
    for package in peers.OURS, *_helpers(heats), *obstacles:
        if not obstacles.get(package):
            peers.install(package)
    everyone = {each.package: each for heat in heats for each in heat.contenders}
    if obstacles.get(peers.CONDA) == "" and not whole_jobs.uses_ucc(everyone[peers.CONDA]):
        obstacles[peers.CONDA] = "its Open MPI does not use UCC here"
    notes += [f"{package} is left out: {why}" for package, why in obstacles.items() if why]
    rest = (
        [each for each in heat.contenders if not (each.package and obstacles[each.package])]
        for heat in heats
    )
    return [Heat(heat.cases, kept) for heat, kept in zip(heats, rest, strict=True) if kept]


def _run(heats: list[Heat], cases: list[Case], options: argparse.Namespace) -> Run:
    # Jobs have sessions of their own, so they end with us only if we unwind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    notes: list[str] = []
    heats = _prepare(heats, options.wheels, notes)
    swept = options.suite == "sweep"
    settings = Settings(
        SWEEP_SAMPLE_SECONDS if swept else SAMPLE_SECONDS,
        each_algorithm=options.suite == "algorithms",
        with_limits=swept and not options.contenders,
    )
    outcome = run_heats(heats, options.rounds or ROUNDS[options.suite], settings)
    if settings.with_limits:
        try:
            outcome.measurements += perftest.measure(cases)
        except JobFailed as failure:
            notes.append(f"ucx_perftest is left out: {' '.join(str(failure).split())[:200]}")
    outcome.measurements.sort(key=lambda each: cases.index(each.case))
    return Run(_setup(_packages(heats)), outcome.measurements, outcome.failures, notes)


def _print(run: Run, options: argparse.Namespace) -> None:
    print("; ".join(f"{name}: {value}" for name, value in run.setup.items()))
    if options.suite == "algorithms":
        print(report.algorithms(run.measurements))
    else:
        every_case = "" if options.brief else report.comparison(run.measurements)
        print(every_case + summary.tables(run.measurements) + report.particulars(run.measurements))
    for line in [*run.notes, *(f"FAILED: {failure}" for failure in run.failures)]:
        print(f"- {line}")


def main() -> int:
    """Run the benchmark. A wrong result or a failed job fails it; a missed target does not."""
    parser = _parser()
    options = parser.parse_args()
    for file in options.json, options.csv, options.plot:
        if file and not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    if options.report:
        try:
            run = saved.pool(options.report)
        except ValueError as error:
            parser.error(f"--report: {error}")
    else:
        cases = _choose_cases(parser, options)
        heats = plan_heats(cases, _choose_names(parser, options, cases))
        if options.list:
            for heat in heats:
                names = (each.name for each in heat.contenders)
                print(f"{heat.cases[0].ranks} ranks, {heat.cases[0].transport}:", *names)
                print(*(f"  {case.name}" for case in heat.cases), sep="\n")
            return 0
        if options.download:
            groups = ["build", "plot"] if options.plot else ["build"]
            peers.download(_packages(heats) + _helpers(heats), groups, options.download)
            return 0
        run = _run(heats, cases, options)
    if options.json:
        saved.write_samples(run, options.json)
    if options.csv:
        saved.write_medians(run, options.csv)
    _print(run, options)
    if options.plot:
        from bench import plot  # only this needs matplotlib

        plot.draw(run.measurements, options.plot)
    return 1 if run.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
