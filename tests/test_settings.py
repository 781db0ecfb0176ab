"""The environment variables, as the source, the manual and the warning know them; and logging."""

import re
from pathlib import Path

import pytest
from support.short_jobs import JOIN

from ucomm._util import env_registry

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "configuration.md").read_text()
NAME = r"UCOMM_[A-Z_]*[A-Z]"


def warning(name, nearest):
    return f"ucomm: {name} is not a setting, and is ignored; the nearest is {nearest}\n"


def test_the_table_has_every_setting_once():
    first_cells = re.findall(r"^\| (`[^|]*)\|", PAGE.partition("\n## Logging")[0], re.MULTILINE)
    assert sorted(re.findall(NAME, " ".join(first_cells))) == sorted(env_registry.SETTINGS)
    own = re.search(r"\n\n([^|]*) are ucomm's own", PAGE)[1]
    assert set(re.findall(NAME, own)) == env_registry.INTERNAL


def test_the_source_uses_just_the_known_variables():
    files = [path for path in ROOT.glob("src/**/*") if path.suffix in (".py", ".pyx")]
    source = " ".join(path.read_text() for path in files)
    used = set(re.findall(f'"({NAME})"(?!\\()', source))  # a call is of one of C's macros
    used -= set(re.findall(f"#define ({NAME})", source))
    used.update(re.findall(rf"\$\{{?({NAME})", (ROOT / "scripts" / "environment.sh").read_text()))
    assert used == env_registry.SETTINGS | env_registry.INTERNAL


def test_a_job_warns_once_of_a_misspelt_variable(launch):
    job = launch(2, JOIN, env={"UCOMM_SLOWWAIT": "5"}).finish()
    assert (job.returncode, job.err) == (0, warning("UCOMM_SLOWWAIT", "UCOMM_SLOW_WAIT"))
    assert job.err in PAGE


@pytest.mark.parametrize("use", ["ucomm.world()", "import ucomm.aio"])
def test_the_warning_goes_through_logging(python, use):
    code = f"""
        import logging, sys, ucomm
        logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
        {use}
    """
    printed = python(code, env={"ucomm_stats": "1", "UCOMM_TRACE\n%s": ""}).succeed()
    warnings = warning(r"'UCOMM_TRACE\n%s'", "UCOMM_TRACE"), warning("ucomm_stats", "UCOMM_STATS")
    assert printed == "".join(f"ucomm WARNING {each}" for each in warnings)
