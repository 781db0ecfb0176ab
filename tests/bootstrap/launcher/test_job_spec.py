"""Jobs of several programs."""


def test_each_program_has_its_own_ranks_variables_and_directory(python, tmp_path):
    code = """
        import sys
        from ucomm.bootstrap.launcher.job import Launcher
        from ucomm.bootstrap.launcher.job_spec import JobSpec, AppContext

        show = 'echo $UCOMM_RANK/$UCOMM_SIZE $UCOMM_APPNUM $0 $COLOUR "$(pwd)"'
        first = AppContext(["sh", "-c", show, "first"], 1)
        second = AppContext(["sh", "-c", show, "second"], 2, {"COLOUR": "red"}, "/")
        sys.exit(Launcher(JobSpec([first, second], variables={"COLOUR": "blue"})).run()[0])
    """
    assert sorted(python(code, cwd=tmp_path).succeed().splitlines()) == [
        f"0/3 0 first blue {tmp_path}",
        "1/3 1 second red /",
        "2/3 1 second red /",
    ]
