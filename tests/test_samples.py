"""Every Python sample in the manual runs, and the sessions that it shows print as shown.

A section's samples make one program. Unless `SETTINGS` says otherwise, it runs on two ranks that
have ``np``, ``ucomm`` and ``comm``, with no network but a loopback of their own.
"""

import dataclasses
import itertools
import re
import tempfile
import textwrap
from collections.abc import Callable

import pytest
from support.device_process import device_environment
from support.manual import PAGES, ROOT, blocks
from support.networks import ISOLATED
from support.short_jobs import JOIN

ERRORS = ROOT / "docs" / "errors.md"  # whose samples fail on purpose
TUTORIAL = ROOT / "docs" / "tutorial.md"
AT_A_PROMPT = "-c", "import sys; exec(open(sys.argv[1]).read())"  # no file for children to import


def on_ranks(count):
    return "-m", "ucomm.run", "-n", count


@dataclasses.dataclass
class Setting:
    """What a sample takes for granted, and a check of what it leaves."""

    before: str = JOIN
    after: str = ""
    command: tuple = on_ranks(2)
    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    environment: Callable[[], dict[str, str]] = dict
    marks: tuple = ()

    def program(self, sample):
        for placeholder, value in self.replaced.items():
            assert placeholder in sample
            sample = sample.replace(placeholder, value)
        return "\n".join([textwrap.dedent(self.before), sample, textwrap.dedent(self.after)])


def recipe(before, after):
    """A framework's recipe, whose weights must match those of a single process."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return Setting(
        before=f"from support.training import *\n{before}",
        after=after,
        environment=lambda: offline | {"PYTHONPATH": str(ROOT / "tests")},
        marks=(pytest.mark.libraries,),
    )


SETTINGS = {
    "README.md#example": Setting(before=""),
    "docs/api.md#receiving-into-out": Setting(
        before=f"{JOIN}comm.send(np.ones((7, 3)), 1 - comm.rank, tag='batch')",
        after="assert rows.shape == (7, 3) and status.source == 1 - comm.rank",
    ),
    "docs/api.md#moving-data": Setting(
        before=JOIN
        + "whole = np.arange(16).reshape(4, 4)\n"
        + "rows = np.vsplit(whole, 2)[comm.rank]\n"
        + "transposed_rows = np.empty_like(rows)",
        after="assert (transposed_rows == np.vsplit(whole.T, 2)[comm.rank]).all()",
    ),
    "docs/api.md#timeouts-and-ctrl-c": Setting(
        before=f"{JOIN}import time; x = np.ones(3); time.sleep(0.3 * comm.rank)",
        replaced={"timeout=60": "timeout=0.05"},
        after="assert total.tolist() == [2, 2, 2]",
    ),
    "docs/asyncio.md#asyncio": Setting(before="", command=()),
    "docs/asyncio.md#dask": Setting(
        before="",
        after="""
            assert client.scheduler.address.startswith("ucomm://")
            assert client.submit(sum, [1, 2]).result() == 3
            client.shutdown()
        """,
        command=AT_A_PROMPT,
        marks=(pytest.mark.libraries,),
    ),
    "docs/gpu.md#gpus": Setting(
        before="",
        after="assert isinstance(total, cupy.ndarray) and (total.get() == 1).all()",
        environment=device_environment,
        marks=(pytest.mark.gpu,),
    ),
    "docs/gpu.md#stream": Setting(
        before="",
        after="assert (x.get() == 0.5).all()",
        environment=device_environment,
        marks=(pytest.mark.gpu,),
    ),
    "docs/gpu.md#cuda-graphs": Setting(
        before="",
        after="assert (x.get() == 8).all()",
        environment=device_environment,
        marks=(pytest.mark.gpu,),
    ),
    "docs/integrations.md#pytorch": Setting(
        before="import torch; model = torch.nn.Linear(1, 1, bias=False)",
        after="""
            model(torch.tensor([[2.0 * dist.get_rank()]])).sum().backward()
            assert model.module.weight.grad.item() == 1
        """,
        marks=(pytest.mark.libraries,),
    ),
    "docs/integrations.md#dask": Setting(
        before="""
            import distributed, numpy as np
            load = lambda rank: np.full(3, 2.0 * rank)
            cluster = distributed.LocalCluster(n_workers=2, processes=False, dashboard_address=None)
        """,
        replaced={"Client(...)": "Client(cluster)"},
        after="assert means == [1, 1]; client.close(); cluster.close()",
        command=(),
        marks=(pytest.mark.libraries,),
    ),
    "docs/integrations.md#ray": Setting(
        before="""
            import ray, ucomm
            from ucomm.bootstrap import Store
            ray.init(num_cpus=2, include_dashboard=False)
        """,
        after="""
            actors = [Rank.remote(), Rank.remote()]
            address, token = ray.get(actors[0].open_store.remote())
            ray.get([each.join.remote(address, token, rank, 2) for rank, each in enumerate(actors)])
        """,
        command=(),
        environment=lambda: {
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes its address loopback
            "RAY_USAGE_STATS_ENABLED": "0",
        },
        marks=(pytest.mark.libraries,),
    ),
    "docs/integrations.md#pytest": Setting(before="", command=("-m", "pytest")),
    "docs/jax.md#jax": Setting(
        before="",
        after="assert jnp.allclose(weights, jnp.array([1, 2, 3]), atol=0.01)",
        marks=(pytest.mark.libraries,),
    ),
    "docs/launching.md#spawn": Setting(before="", command=()),
    "docs/launching.md#starting-ranks-by-hand": Setting(
        before="import os, ucomm; rank, token = int(os.environ['UCOMM_RANK']), 'secret'",
        replaced={"10.0.0.5": "127.0.0.1"},
        after="assert comm.allgather(rank) == [0, 1, 2, 3]",
        command=on_ranks(4),
    ),
    "docs/launching.md#the-store": Setting(before="", command=()),
    "docs/mpi4py.md#switching": Setting(before=""),
    "docs/training.md#accelerate": recipe(
        "model, optimizer, loader = regression()", "check(model, regression_alone())"
    ),
    "docs/training.md#lightning": recipe(
        "module, loader = lightning_regression()", "check(module, regression_alone())"
    ),
    "docs/training.md#hugging-face-trainer": recipe(
        "model, dataset = language_model()", "check(model, language_model_alone(arguments))"
    ),
    "docs/tutorial.md#a-gpu-array": Setting(
        before="",
        after="assert isinstance(total, cupy.ndarray) and (total.get() == 2).all()",
        environment=device_environment,
        marks=(pytest.mark.gpu,),
    ),
    "docs/windows.md#windows-and-memory": Setting(
        after="assert sorted(comm.allgather(ticket)) == [0, 1]"
    ),
    "docs/windows.md#memory-handles": Setting(
        before="import numpy as np, ucomm; array = np.zeros(8)",
        after="assert array.tolist() == [0, 0, 1, 1, 1, 1, 0, 0]",
        command=(),
    ),
}


def find_sessions():
    """The code and the session of each section of the tutorial that shows its output."""
    return {
        f"docs/tutorial.md#{code.anchor}": (code.text, session.text)
        for code, session in itertools.pairwise(blocks(TUTORIAL))
        if (code.language, session.language) == ("python", "console")
    }


SESSIONS = find_sessions()


def find_samples():
    samples = {}
    for page in PAGES:
        for anchor, language, text in blocks(page):
            if language in ("python", "py") and page != ERRORS:
                section = f"{page.relative_to(ROOT)}#{anchor}"
                samples[section] = samples.get(section, "") + text
    return {section: text for section, text in samples.items() if section not in SESSIONS}


SAMPLES = find_samples()


def test_every_setting_has_its_sample():
    assert SETTINGS.keys() - SAMPLES.keys() == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "section", [pytest.param(name, marks=SETTINGS.get(name, Setting()).marks) for name in SAMPLES]
)
def test_the_sample_runs(section, start, tmp_path):
    setting = SETTINGS.get(section, Setting())
    script = tmp_path / "sample.py"
    script.write_text(setting.program(SAMPLES[section]))
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        env = setting.environment() | {"HOME": folder, "TMPDIR": folder}
        job = start(*setting.command, script, before=ISOLATED, env=env, cwd=tmp_path).finish()
    assert job.returncode == 0, job.out + job.err
    assert "Traceback" not in job.err, job.err


def test_the_readmes_example_prints_what_it_shows(start, tmp_path):
    readme = (ROOT / "README.md").read_text()
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    session = re.search(r"\$ ucomm\.run -n (\d+) (\S+)\n(.*?)```", readme, re.DOTALL)
    ranks, name, shown = session.groups()
    (tmp_path / name).write_text(code)
    assert start(*on_ranks(ranks), tmp_path / name).succeed() == shown


@pytest.mark.parametrize("section", SESSIONS)
def test_the_tutorial_prints_what_it_shows(section, start, tmp_path):
    code, session = SESSIONS[section]
    command, _, shown = session.partition("\n")
    _, launcher, *options, name = command.split()
    (tmp_path / name).write_text(code)
    printed = start("-m", launcher, *options, tmp_path / name).succeed()
    assert printed.replace(f"{tmp_path}/", "") == shown


@pytest.mark.slow
def test_the_errors_print_as_shown(start, tmp_path):
    opening, *others = blocks(ERRORS)
    assert others[-1].language != "python"
    checked = 0
    for before, block in itertools.pairwise([opening._replace(language=""), *others]):
        has_code = before.language == "python"
        assert block.language == "console" or not has_code, f"no session follows {before}"
        if block.language == "console":
            command, *shown = block.text.splitlines()
            *settings, _, _, ranks, name = command.split()[1:]
            script = tmp_path / name
            script.write_text(opening.text + before.text * has_code)
            env = dict(setting.split("=") for setting in settings)
            # One job at a time, since a message leaves out a rank that is slow to answer.
            printed = start(*on_ranks(ranks), script, env=env).finish().err
            assert set(shown) <= set(printed.replace(f"{tmp_path}/", "").splitlines()), printed
            checked += 1
    assert checked >= 10
