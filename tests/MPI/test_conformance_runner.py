"""What scripts/conformance makes of cases that fail, skip or crash."""

from conformance import jobs, suite
from conformance.__main__ import judge

CASES = """
import os, sys, types, unittest
rank = int(os.environ["UCOMM_RANK"])
sys.modules["mpi4py.MPI"] = types.SimpleNamespace(COMM_WORLD=types.SimpleNamespace(rank=rank))
class Cases(unittest.TestCase):
    def test_a_fails(self):
        with self.subTest(number=7):
            self.assertEqual(rank, 0)
    def test_b_crashes(self):
        if rank:
            os.abort()
    def test_c_skips(self):
        self.skipTest("no reason")
    def test_d_left_out(self):
        self.fail()
    def test_e_passes(self):
        pass
unittest.main()
"""


def test_every_case_gets_its_worst_outcome_on_any_rank(tmp_path):
    (tmp_path / "cases.py").write_text(CASES)
    program = suite.Program("cases", [str(tmp_path / "cases.py")])
    results = jobs.run(jobs.on_ucomm(2), program, ["*"], ["*_left_out"], limit=60)
    fails, crashes, skips, passes = results.values()
    assert [each.outcome for each in results.values()] == ["failed", "failed", "skipped", "passed"]
    assert "on rank 1" in fails.detail and "number=7" in fails.detail
    assert "SIGABRT" in crashes.detail
    assert judge("case", skips, {"case": skips}).outcome == "skipped"
    assert judge("case", skips, {"case": passes}).outcome == "failed"
