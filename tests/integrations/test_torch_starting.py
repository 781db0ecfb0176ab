"""The ways to start a program on the backend. PyTorch's store listens on every interface, so the
jobs that use it run in networks of their own."""

import re
import textwrap
from pathlib import Path

import pytest
from support.networks import ISOLATED, Network
from support.pytorch import ENVIRONMENT

pytestmark = pytest.mark.libraries

EXAMPLE = Path(__file__).parents[2] / "examples" / "ddp.py"
PATIENCE = 240


def output_of(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, (out + err).decode()
    return out.decode()


def test_the_example_has_the_same_losses_on_ucomm_and_on_gloo(start):
    code = f"""if True:  # one job runs both, since importing PyTorch takes longer than training
        import runpy, sys
        for sys.argv[1:] in [], ["--backend=gloo"]:
            runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """
    job = start("-m", "ucomm.run", "-n", 2, "-c", code, env=ENVIRONMENT)
    output = output_of(job)
    ours, expected = (
        [float(loss) for loss in re.findall(rf"loss (\S+) on {backend}", output)]
        for backend in ("ucomm", "gloo")
    )
    assert len(ours) == 10 and ours[-1] < ours[0] / 4
    assert ours == pytest.approx(expected, abs=1e-5)


def test_spawned_processes_form_groups_in_turn_and_beside_gloo(start, tmp_path):
    script = tmp_path / "script.py"
    code = """
        import os, sys
        from datetime import timedelta
        import torch, torch.distributed as dist

        def total(group=None):
            x = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
            return x.item()

        def main(rank):
            store = dist.TCPStore("127.0.0.1", 29500, 2, rank == 0)
            for _ in range(2):  # the second finds the first one's keys
                dist.init_process_group("ucomm", store=store, rank=rank, world_size=2)
                assert total() == 3
                assert dist.group.WORLD.comm.counters()["allreduce.shm_direct"] == 1
                dist.destroy_process_group()
            os.environ["UCOMM_TOKEN"] = "not for the store"
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            assert total(dist.new_group(backend="ucomm")) == 3
            assert os.environ["UCOMM_TOKEN"].encode() not in open(sys.argv[1], "rb").read()
            group = dist.new_group(backend="ucomm")
            if rank == 1:
                dist.barrier(group)
                os._exit(0)
            dist.barrier(group)
            for call in (
                lambda: total(group),
                lambda: dist.new_group(backend="ucomm", timeout=timedelta(seconds=0.1)),
            ):
                try:
                    call()
                except RuntimeError as error:
                    print(error)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    script.write_text(textwrap.dedent(code))
    job = start(script, tmp_path / "store", before=ISOLATED, env=ENVIRONMENT)
    output = output_of(job)
    assert re.search(r"RankFailedError: allreduce.*rank 1", output), output
    assert "timed out forming a group of 2, waiting for rank 1" in output


def test_hosts_find_each_other_through_pytorchs_store():
    code = """
        rank = int(os.environ["UCOMM_RANK"])
        for name in [name for name in os.environ if name.startswith("UCOMM_")]:
            del os.environ[name]
        import torch, torch.distributed as dist
        # As where the master's name leads to loopback on its own host.
        master = "192.0.2.1" if rank else "127.0.1.1"
        dist.init_process_group("ucomm", f"tcp://{master}:29500", rank=rank, world_size=2)
        x = torch.full((100_000,), rank + 1.0)
        work = dist.all_reduce(x, async_op=True)
        work.get_future().then(lambda _: time.sleep(0.3) or print("callback", flush=True))
        work.wait()
        assert x.tolist() == [3] * 100_000
        assert dist.group.WORLD.comm.counters()["bytes.tcp"] >= x.nbytes // 2
        work.get_future().wait()  # and exit, with a thread still inside PyTorch
    """
    with Network(2) as network:
        ranks = network.start_job([0, 1], code, join="")
        assert [output_of(rank) for rank in ranks] == ["callback\n"] * 2


def test_installing_ucomm_changes_nothing_for_other_programs(python):
    code = """
        import sys, torch, torch.distributed as dist
        assert "ucomm.integrations.torch" in sys.modules
        assert sys.modules.keys().isdisjoint(["ucomm.bootstrap", "ucomm.comm"])
        assert "libuc" not in open("/proc/self/maps").read()
        assert dist.get_default_backend_for_device("cpu") == "gloo"
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name())
        dist.destroy_process_group()

        try:
            dist.init_process_group("ucomm", "ucomm://", rank=1, world_size=2)
        except Exception as error:
            assert "rank is 1, but this process is rank 0 of a job of 1" in str(error)
        dist.init_process_group("ucomm", "ucomm://")
        print(dist.get_world_size())
    """
    assert python(code, env=ENVIRONMENT).succeed() == "gloo\n1\n"


def test_a_device_id_is_accepted_also_by_later_groups_and_meshes(start):
    code = """if True:
        from unittest import mock
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        gpu = torch.device("cuda:0")
        # PyTorch only checks that there is such a device; the tensors below are on the CPU.
        with mock.patch.multiple(
            torch.accelerator,
            current_accelerator=lambda check_available=False: torch.device("cuda"),
            device_count=lambda: 1,
            is_available=lambda: True,
        ):
            dist.init_process_group("ucomm", device_id=gpu)
            groups = [dist.group.WORLD, dist.new_group(), dist.new_group([0, 1], device_id=gpu)]
            groups += init_device_mesh("cpu", (2, 1)).get_all_groups()
            groups.append(dist.split_group(split_ranks=[[0], [1]]))
            groups.append(dist.split_group(groups[1], [[0, 1]]))
            assert dist.get_process_group_ranks(groups[-2]) == [dist.get_rank()]
        totals = []
        for group in groups:
            assert group.streams.given_device == gpu
            x = torch.tensor(1)
            dist.all_reduce(x, group=group)
            dist.barrier(group)
            totals.append(x.item())
        assert totals == [2, 2, 2, 2, 1, 1, 2]

        # NCCL makes a communicator each time, and hangs if the ranks' numbers of them differ.
        Backend = torch._C._distributed_c10d.Backend
        for backends in "cpu:ucomm,cuda:gloo", "cuda:gloo,cpu:ucomm":
            with mock.patch.object(Backend, "eager_connect_single_device") as connect:
                group = dist.new_group(backend=backends)
            assert connect.call_args_list == [mock.call(gpu)], backends
            assert isinstance(group._get_backend(gpu), dist.ProcessGroupGloo)  # a parent to split
        dist.destroy_process_group()
    """
    output_of(start("-m", "ucomm.run", "-n", 2, "-c", code, env=ENVIRONMENT))


@pytest.mark.slow
def test_the_gpu_checks_program_for_mixed_groups_runs_with_gloo(start):
    program = ["-m", "ucomm.run", "-n", 2, "-m", "support.torch_mixed", "cpu"]
    job = start(*program, "cpu:gloo,cuda:ucomm", env=ENVIRONMENT)
    assert output_of(job).splitlines()[-1] == "gloo ucomm"


def test_the_gpu_benchmarks_ddp_step_is_right_on_both_backends(start):
    options = "--memory", "host", "--contenders", "ddp", "--bytes", 4096
    output = output_of(start("-m", "bench.gpu", *options, cwd=EXAMPLE.parents[1]))
    assert re.findall(r"DDP step on (\w+) .* 8 KiB \| \d", output) == ["ucomm", "Gloo"]
