"""PyTorch programs that rely on torchrun's variables, under ucomm.run and in a network of their
own. tests/test_samples.py trains with the recipes of docs/training.md."""

import sys

import pytest
from support.jobs import TESTS
from support.networks import ISOLATED

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def test_the_launchers_address_opens_no_listener_beyond_loopback(launch):
    code = """
        import torch, torch.distributed as dist
        from accelerate import Accelerator

        def check():
            total = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(total)
            assert (dist.get_rank(), total.item()) == (rank, 3)
            rows = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
            dist.barrier()
            dist.destroy_process_group()
            return {row.split()[3].rpartition(":")[0] for row in rows}

        assert Accelerator(cpu=True).num_processes == 2 and dist.get_backend() == "gloo"
        assert check() == {"127.0.0.1"} and os.environ["GLOO_SOCKET_IFNAME"] == "lo"
        address = "tcp://{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
        for backend, method in ("gloo", address), ("ucomm", "env://"):
            dist.init_process_group(backend, method, rank=rank, world_size=size)
            assert check() == {"127.0.0.1"}
        os.environ.update(MASTER_PORT="29500")
        dist.init_process_group("gloo")
        assert check() != {"127.0.0.1"}  # a port of the program's own has PyTorch's store
    """
    job = launch(2, code, before=ISOLATED, env=OFFLINE).finish()
    assert job.returncode == 0 and "separate copy" not in job.err, job.err


def test_a_ranks_child_is_alone_and_its_launchers_form_groups_of_their_own(launch, tmp_path):
    child = tmp_path / "child.py"
    child.write_text("""if True:
        import os, sys, torch, torch.distributed as dist, ucomm

        def report(rank=-1, size=-1):
            dist.init_process_group("gloo", rank=rank, world_size=size)
            dist.barrier()
            os.write(1, f"{sys.argv[1]}:{dist.get_rank()}/{dist.get_world_size()} ".encode())
            assert sys.argv[1] == "forked" or ucomm.world().size == dist.get_world_size()
            dist.destroy_process_group()

        if sys.argv[1] == "plain":
            sys.argv[1] = "forked"
            torch.multiprocessing.start_processes(report, (2,), 2, start_method="fork")
            sys.argv[1] = "plain"
        report()
    """)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29500"]
    commands = [[str(child), "plain"], [*torchrun, str(child), "torchrun"]]
    code = f"""
        for command in {commands} if rank == 0 else ():
            subprocess.run([{sys.executable!r}, *command], check=True)
    """
    job = launch(2, code, before=ISOLATED, env={"GLOO_SOCKET_IFNAME": "lo"}).finish()
    assert job.returncode == 0, job.err
    groups = ["forked:0/2", "forked:1/2", "plain:0/1", "torchrun:0/2", "torchrun:1/2"]
    assert sorted(word for word in job.out.split() if "/" in word) == groups


def test_frameworks_train_as_one_job_without_being_told(launch, tmp_path):
    code = """
        import accelerate, lightning, transformers
        from support.training import *

        assert lightning.Fabric().world_size == 2 and lightning.Fabric(devices=1).world_size == 1
        module, loader = lightning_regression()
        strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend="ucomm")
        assert lightning.Trainer(devices="auto", logger=False).world_size == 2
        lightning.Trainer(strategy=strategy, max_epochs=1).fit(module, loader)
        check(module, regression_alone())

        accelerator = accelerate.Accelerator()
        model, optimizer, loader = accelerator.prepare(*regression())
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(loss(model(inputs), targets))
            optimizer.step()
        check(model, regression_alone())

        model, dataset = language_model()
        arguments = transformers.TrainingArguments("checkpoints")
        transformers.Trainer(model, arguments, train_dataset=dataset).train()
        check(model, language_model_alone(arguments))
    """
    environment = OFFLINE | {"PYTHONPATH": str(TESTS)}
    job = launch(2, code, before=ISOLATED, env=environment, cwd=tmp_path).finish()
    assert job.returncode == 0 and "separate copy" not in job.err, job.err


SWEEP = "import accelerate, ucomm; ucomm.world(); assert accelerate.Accelerator().num_processes < 2"


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (SWEEP, "cpu=True"),
        ("if rank == 0: import lightning; lightning.Trainer(devices=1, logger=False)", "devices="),
    ],
)
def test_a_framework_that_runs_as_separate_copies_is_reported(launch, code, remedy):
    job = launch(2, code, before=ISOLATED, env=OFFLINE).finish()
    assert job.returncode == 0, job.err
    assert job.err.count("separate copy") == 1 and remedy in job.err.partition("separate copy")[2]
