"""Runs mpi4py's own test suite, unedited, on ucomm.MPI.

A skipped case counts as a failure unless MPICH skips it too. exceptions.toml lists the cases
that are left out, and those that are expected to fail.
"""

import argparse
import glob
import json
import sys
import textwrap
import time
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from conformance import jobs, suite

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())
MOST_EXPECTED_FAILURES = 0.01
FAULTS = ("failed", "passed unexpectedly")


def parse():
    parser = argparse.ArgumentParser("scripts/conformance", description=__doc__)
    add = parser.add_argument
    add("programs", nargs="*", help="such as test_comm or 'test_cco_*' (default: all)")
    add("-n", dest="ranks", default="1,2,3,4", help="numbers of ranks (default: %(default)s)")
    add("-k", dest="cases", action="append", help="only cases whose name contains this")
    add("-j", dest="jobs", type=int, default=2, help="jobs at a time (default: %(default)s)")
    add("--limit", type=float, default=120, help="seconds for a case (default: %(default)s)")
    add("--shown", type=int, default=3, help="failures shown in full, per job (default: 3)")
    add("--report", type=Path, help="write every case's result to this file, as JSON")
    add("--mpich", action="store_true", help="run on MPICH instead, for comparison")
    options = parser.parse_args()
    if not all(count.isdecimal() and int(count) for count in options.ranks.split(",")):
        parser.error(f"-n needs numbers such as 2,3, not {options.ranks!r}")
    return options


def choose(patterns):
    programs = [each for each in suite.programs() if f"{each.name}.*" not in EXCEPTIONS["left_out"]]
    chosen = [] if patterns else programs
    for pattern in patterns:
        name = "test_" + pattern.removesuffix(".py").removeprefix("test_")
        matching = [program for program in programs if fnmatchcase(program.name, name)]
        if not matching:
            sys.exit(f"scripts/conformance: {pattern!r} names no program, or one that is left out")
        chosen += matching
    return chosen


def judge(case, result, on_mpich):
    outcome, detail = result
    if outcome == "skipped" and (case not in on_mpich or on_mpich[case].outcome != "skipped"):
        theirs = on_mpich.get(case, jobs.Result("has no such case", ""))
        outcome, detail = "failed", f"skipped {detail}; but on MPICH it {' '.join(theirs)}"
    if any(fnmatchcase(case, pattern) for pattern in EXCEPTIONS["expected_failures"]):
        renamed = {"failed": "failed as expected", "passed": "passed unexpectedly"}
        outcome = renamed.get(outcome, outcome)
    return jobs.Result(outcome, detail)


def examine(program, ranks, options):
    began = time.monotonic()
    only = [f"*{text}*" for text in options.cases or [""]]
    launcher = jobs.on_mpich if options.mpich else jobs.on_ucomm
    results = jobs.run(launcher(ranks), program, only, [*EXCEPTIONS["left_out"]], options.limit)
    if not options.mpich:
        skipped = [glob.escape(case) for case in results if results[case].outcome == "skipped"]
        on_mpich = skipped and jobs.run(jobs.on_mpich(ranks), program, skipped, [], options.limit)
        results = {case: judge(case, result, on_mpich) for case, result in results.items()}
    lines = [f"{program.name} on {ranks}: {tally(results)} in {time.monotonic() - began:.1f} s"]
    faults = [case for case in results if results[case].outcome in FAULTS]
    for index, case in enumerate(faults):
        outcome, detail = results[case]
        if index < options.shown:
            lines += [f"  {outcome.upper()} {case}", textwrap.indent(detail.rstrip(), "      ")]
        else:
            lines.append(f"  {outcome.upper()} {case}: {detail.rstrip().rpartition(chr(10))[2]}")
    print("\n".join([*lines, ""]), end="", flush=True)
    return results


def tally(results):
    counts = Counter(result.outcome for result in results.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no cases"


def main():
    options = parse()
    suite.download()
    programs = choose(options.programs)
    counts = [int(count) for count in options.ranks.split(",")]
    results = {ranks: {} for ranks in counts}
    work = [(program, ranks) for ranks in counts for program in programs]
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(lambda each: examine(*each, options), work)
        for (_, ranks), found in zip(work, outcomes, strict=True):
            results[ranks] |= found
    if options.report:
        options.report.write_text(json.dumps(results, indent=1))
    good = any(results.values())
    for ranks, cases in results.items():
        print(f"On {ranks} ranks, {len(cases)} cases: {tally(cases)}")
        outcomes = Counter(result.outcome for result in cases.values())
        good &= not any(outcomes[fault] for fault in FAULTS)
        is_whole = not (options.programs or options.cases)
        if is_whole and outcomes["failed as expected"] > MOST_EXPECTED_FAILURES * len(cases):
            print(f"More than {MOST_EXPECTED_FAILURES:.0%} of them are expected failures")
            good = False
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
