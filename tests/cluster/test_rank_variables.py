"""torchrun's variables in jobs on several hosts."""

import pytest
from support.clusters import LAUNCHER, lines
from support.networks import address

SHOW = """
    import socket
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR"
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    comm = join()
    server = socket.create_server(master) if comm.rank == 0 else None
    assert len({*comm.allgather(os.environ["TORCHELASTIC_RUN_ID"])}) == 1
    socket.create_connection(master, 10).close()
    comm.barrier()
    say(*map(os.environ.get, names.split()))
"""


@pytest.mark.lengthy
@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_over_ssh_all_ranks_reach_rank_0_at_the_masters_address(cluster, first, second):
    hosts = f"host{first},host{second},host{first}"
    flags = "--ssh", cluster.stand_in_for_ssh(), "--hosts", hosts
    job = cluster.start(0, *LAUNCHER, *flags, cluster.script(SHOW), env={"MASTER_PORT": "1"})
    places = "0 3 0 2 0 2", "1 3 0 1 1 2", "2 3 1 2 0 2"
    assert lines(job.succeed()) == [f"{place} {address(first)}" for place in places]


def start_nodes(cluster, code, *sizes):
    flags = "--nnodes", len(sizes), "--store", f"{address(0)}:29400", cluster.script(code)
    env = {"UCOMM_TOKEN": "secret"}
    return [
        cluster.start(node, *LAUNCHER, "-n", size, "--node-rank", node, *flags, env=env)
        for node, size in enumerate(sizes)
    ]


@pytest.mark.lengthy
def test_so_they_do_with_a_launcher_on_each_host(cluster):
    output = "".join(job.succeed() for job in start_nodes(cluster, SHOW, 1, 2))
    places = "0 3 0 1 0 2", "1 3 0 2 1 2", "2 3 1 2 1 2"
    assert lines(output) == [f"{place} {address(0)}" for place in places]


@pytest.mark.libraries
def test_gloo_starts_across_hosts_whose_names_do_not_resolve(cluster):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(int(os.environ["RANK"]) + 1)
        dist.all_reduce(total)
        say(total.item(), not {"*", "0.0.0.0", "::"} & {*listening()})
        dist.destroy_process_group()
    """
    assert [job.succeed() for job in start_nodes(cluster, code, 1, 1)] == ["3 True\n"] * 2
