"""What each rank runs: ``rank.py FOLDER PYTHON_ARGUMENT...``.

It runs a program of the suite as Python would, but only the cases that FOLDER/selection.json
chooses, and appends each one's outcome to a file in FOLDER.
"""

import json
import os
import runpy
import sys
import unittest
from fnmatch import fnmatchcase

folder, *arguments = sys.argv[1:]
with open(os.path.join(folder, "selection.json")) as file:
    selection = json.load(file)


def name_of(test):
    """``program.Class.method``. A failure outside any case is named after its fixture."""
    test = getattr(test, "test_case", test)  # of a subtest
    return ".".join([selection["program"], *test.id().split(".")[-2:]])


def record(test, outcome, detail=""):
    rank = sys.modules["mpi4py.MPI"].COMM_WORLD.rank if record.rank is None else record.rank
    record.rank = rank
    with open(os.path.join(folder, f"{rank}.jsonl"), "a") as file:
        print(json.dumps([name_of(test), outcome, detail]), file=file)


record.rank = None


class Recorder(unittest.TextTestResult):
    def startTest(self, test):
        super().startTest(test)
        record(test, "started")

    def stopTest(self, test):
        super().stopTest(test)
        record(test, "passed")  # any worse outcome outweighs this

    def addSkip(self, test, reason):
        super().addSkip(test, reason)
        record(test, "skipped", reason)

    def addError(self, test, error):
        super().addError(test, error)
        record(test, "failed", self.errors[-1][1])

    def addFailure(self, test, error):
        super().addFailure(test, error)
        record(test, "failed", self.failures[-1][1])

    def addSubTest(self, test, subtest, error):
        super().addSubTest(test, subtest, error)
        if error is not None:
            record(test, "failed", f"{subtest}\n{self._exc_info_to_string(error, test)}")

    def addUnexpectedSuccess(self, test):
        super().addUnexpectedSuccess(test)
        record(test, "failed", "it passed, but the suite expects it to fail")

    def printErrors(self):
        pass


def add_if_chosen(suite, test, add=unittest.TestSuite.addTest):
    def matches(patterns):
        return any(fnmatchcase(name_of(test), pattern) for pattern in patterns)

    is_case = isinstance(test, unittest.TestCase) and type(test).__module__ != "unittest.loader"
    if not is_case or (matches(selection["only"]) and not matches(selection["without"])):
        add(suite, test)


unittest.TextTestRunner.resultclass = Recorder
unittest.TestSuite.addTest = add_if_chosen
sys.dont_write_bytecode = True
try:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[0] = os.path.dirname(arguments[0])
        runpy.run_path(arguments[0], run_name="__main__")
except SystemExit as error:
    if not isinstance(error.code, int):
        raise
    # A rank that exited with 1 for a failed case would end the ranks that have more to run.
