"""Which interface a job uses, and which UCX."""

import signal
import sys

import pytest
from support.clusters import (
    LAUNCHER,
    LISTENING,
    OWN_UCX,
    RING,
    RING_ON_TWO_HOSTS,
    lines,
    wait_until,
)
from support.networks import Network, obstacle_to_namespaces

from ucomm.bootstrap.wireup import interfaces
from ucomm.bootstrap.wireup.interfaces import Interface
from ucomm.core.ucx import loader, worker_settings
from ucomm.errors import ConfigError
from ucomm.integrations import rendezvous

CLUSTER = pytest.mark.cluster
PRESENT = [
    Interface("lo", "127.0.0.1"),
    Interface("docker0", "203.0.113.1", is_bridge=True),
    Interface("eno1", "2001:db8::5"),
    Interface("eno1", "192.0.2.5"),
    Interface("ib0", "198.51.100.5"),
]
LOGGING = "    import logging; logging.basicConfig(level='INFO', format='%(message)s')"


@pytest.fixture
def mocked(monkeypatch):
    monkeypatch.setattr(interfaces, "list_interfaces", lambda: list(PRESENT))
    monkeypatch.delenv("UCOMM_INTERFACE", raising=False)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    return monkeypatch


def test_bridges_are_offered_last_and_loopback_never(mocked):
    assert interfaces.advertised_ips() == [
        "192.0.2.5",
        "198.51.100.5",
        "2001:db8::5",
        "203.0.113.1",
    ]


@pytest.mark.parametrize(
    ("interface", "devices", "ips"),
    [
        ("ib0", "", "198.51.100.5"),
        ("ib0", "mlx5_0:1", "198.51.100.5"),
        ("ib0", "all", "198.51.100.5"),
        ("ib0", "mlx5_0:1,eno1", "192.0.2.5 2001:db8::5"),
        ("ib0", "eno1,ib0", "198.51.100.5"),
        ("absent", "^docker0,eno1", "198.51.100.5"),
        ("", "lo", ""),
    ],
)
def test_only_the_interfaces_that_the_user_has_chosen_are_offered(mocked, interface, devices, ips):
    mocked.setenv("UCOMM_INTERFACE", interface)
    mocked.setenv("UCX_NET_DEVICES", devices)
    assert interfaces.advertised_ips() == ips.split()


def test_the_store_of_dask_or_pytorch_keeps_to_ucxs_devices(mocked):
    mocked.setattr(interfaces, "own_ip_towards", lambda _: "192.0.2.5")
    assert rendezvous.locate("192.0.2.6")[1] == "192.0.2.5"
    mocked.setenv("UCX_NET_DEVICES", "ib0")
    assert rendezvous.locate("192.0.2.6")[1] == "198.51.100.5"


@pytest.mark.parametrize(
    ("setting", "ip"),
    [
        ("", "192.0.2.5"),
        ("ib0", "198.51.100.5"),
        ("absent, ib*,eno1", "198.51.100.5"),
        ("eno1", "192.0.2.5"),
        ("198.51.100.0/24", "198.51.100.5"),
        ("2001:db8::/32", "2001:db8::5"),
    ],
)
def test_the_interface_that_reaches_the_store_is_used_unless_another_is_named(mocked, setting, ip):
    mocked.setenv("UCOMM_INTERFACE", setting)
    assert interfaces.choose("192.0.2.5", "192.0.2.6").ip == ip


def test_a_host_that_keeps_its_address_on_lo_uses_the_interface_of_the_route(mocked):
    mocked.setattr(interfaces.netlink, "interface_towards", lambda _: "ib0")
    assert interfaces.choose("203.0.113.77", "192.0.2.6").name == "ib0"


def test_an_interface_that_is_not_there_is_named_with_those_that_are(mocked):
    mocked.setenv("UCOMM_INTERFACE", "eth9")
    with pytest.raises(ConfigError, match=r"eth9 matches no interface of host .* ib0 \(198"):
        interfaces.choose("192.0.2.5", "")


def test_active_rdma_ports_stay_in_play_if_ucx_can_use_them(monkeypatch, tmp_path):
    for port, state in ("mlx5_0/ports/1", "4: ACTIVE"), ("mlx5_1/ports/1", "1: DOWN"):
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(f"{state}\n")
    loader.load()
    monkeypatch.setattr(loader, "RDMA_DEVICES", str(tmp_path))
    monkeypatch.setattr(worker_settings, "_RDMA_ACCESS", str(tmp_path))

    def devices():
        return worker_settings.interface_defaults("eno1", is_bridge=False, is_ipv6=False)

    assert devices() == {"NET_DEVICES": "eno1"}  # the wheel has no verbs
    monkeypatch.setattr(worker_settings, "_has_rdma_module", lambda: True)
    assert devices() == {"NET_DEVICES": "eno1,mlx5_0:1"}


@CLUSTER
def test_no_test_is_left_out_for_want_of_namespaces():
    assert obstacle_to_namespaces() == ""


@pytest.fixture(scope="module")
def cluster_with_second_network(cluster):
    cluster.add_second_network()
    return cluster


@pytest.fixture
def two_networks(cluster_with_second_network):
    hosts = cluster_with_second_network
    wait_until(lambda: not hosts.pythons(), "an earlier job's store to end")
    return hosts


@pytest.fixture
def launch(two_networks):
    def launch(code, *flags, hosts="host0,host1", **variables):
        flags += ("--ssh", two_networks.stand_in_for_ssh(), "--hosts", hosts)
        return two_networks.start(0, *LAUNCHER, *flags, two_networks.script(code), env=variables)

    return launch


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("flags", "used", "unused"),
    [
        ("", "eth0", "eth1"),
        ("--interface 198.51.100.0/24 --store 192.0.2.1:0", "eth1", "eth0"),
        pytest.param("--store 198.51.100.1:0", "eth1", "eth0", marks=CLUSTER),
        pytest.param("--store [2001:db8::1]:0", "eth1", "eth0", marks=CLUSTER),
        pytest.param("--env UCX_NET_DEVICES=eth1", "eth1", "eth0", marks=CLUSTER),
    ],
)
def test_traffic_takes_the_chosen_network(launch, two_networks, flags, used, unused):
    before = {name: two_networks.received(1, name) for name in (used, unused)}
    job = launch(LOGGING + RING, *flags.split()).finish()
    assert lines(job.out) == ["0 host0 0 3 tcp", "1 host1 0 3 tcp"], job.err
    came = {name: two_networks.received(1, name) - before[name] for name in before}
    assert came[used] > 1_000_000 > 100_000 > came[unused]
    reports = [f"ucomm: rank {n} on host host{n} uses interface {used}" for n in (0, 1)]
    assert [line.partition(" (")[0] for line in lines(job.err)] == reports * ("UCX" not in flags)


@pytest.mark.parametrize(
    ("flags", "ips"),
    [
        ("", "127.0.0.1 192.0.2.1"),
        pytest.param("--store 0.0.0.0:29400", "127.0.0.1 192.0.2.1", marks=CLUSTER),
        pytest.param("--store 198.51.100.1:0", "198.51.100.1", marks=CLUSTER),
        pytest.param("--env UCX_NET_DEVICES=eth1", "127.0.0.1 198.51.100.1", marks=CLUSTER),
    ],
)
def test_before_ranks_start_the_store_listens_only_where_hosts_reach_it(launch, flags, ips):
    job = launch("say(host, *listening())", *flags.split())
    assert lines(job.succeed()) == [f"host0 {ips}", "host1"]


@pytest.mark.parametrize(
    ("resolved", "at_first", "at_last"),
    [
        (
            "127.0.1.1",
            "127.0.0.1 127.0.1.1 192.0.2.1 198.51.100.1 2001:db8::1 203.0.113.1",
            "127.0.0.1 127.0.1.1 198.51.100.1",
        ),
        pytest.param("198.51.100.1", *["127.0.0.1 198.51.100.1"] * 2, marks=CLUSTER),
    ],
)
def test_a_store_that_is_given_by_name_keeps_the_addresses_that_nodes_use(
    two_networks, resolved, at_first, at_last
):
    look = two_networks.script("say(*listening())")

    def node(number, ip):
        two_networks.resolve(number, {"first": ip})
        flags = "-n", 1, "--nnodes", 2, "--node-rank", number, "--store", "first:29400"
        script = two_networks.script(f"    say(*listening())\n{LISTENING}")
        return two_networks.start(number, *LAUNCHER, *flags, script, env={"UCOMM_TOKEN": "t"})

    first = node(0, resolved)
    wait_until(lambda: two_networks.processes_on(0, "store.daemon"), "the store")
    assert two_networks.start(0, sys.executable, look).succeed() == f"{at_first}\n"
    second = node(1, "198.51.100.1")
    assert first.succeed() == f"{at_last}\nhost0 {at_last}\n"
    assert second.succeed() == "\nhost1 198.51.100.2\n"


def test_under_another_launcher_the_store_and_ports_keep_to_the_jobs_network(two_networks):
    script = two_networks.script(f"    from ucomm import MPI; MPI.Open_port()\n{LISTENING}")
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
    ranks = [
        two_networks.start(rank, sys.executable, script, env=job | {"SLURM_PROCID": str(rank)})
        for rank in (0, 1)
    ]
    assert [rank.succeed() for rank in ranks] == [
        "host0 127.0.0.1 192.0.2.1\n",
        "host1 192.0.2.2\n",
    ]


@pytest.mark.parametrize("name", ["SIGUSR1", pytest.param("SIGUSR2", marks=CLUSTER)])
def test_a_checkpoint_signal_reaches_the_handlers_of_every_host(launch, name):
    code = f"""
    import signal
    heard = []
    signal.signal(signal.{name}, lambda *_: heard.append(True))
    comm = join()
    say("up")
    while not heard:
        time.sleep(0.01)
    say(comm.allreduce(len(heard)))
    """
    job = launch(code)
    job.read_until(b"up\n", 2)
    job.send_signal(signal.Signals[name])
    assert (job.finish().returncode, job.out) == (0, "2\n2\n"), job.err


@CLUSTER
def test_a_bridge_is_used_if_it_is_the_way_to_the_store(launch, two_networks):
    two_networks.shell(
        2,
        "ip link add br0 up type bridge; ip address flush dev eth1; ip link set eth1 master br0;"
        "ip address add 198.51.100.3/24 dev br0",
    )
    job = launch(LOGGING + RING, "--store", "198.51.100.1:0", hosts="host0,host2").finish()
    assert lines(job.out) == ["0 host0 0 3 tcp", "1 host2 0 3 tcp"], job.err
    assert "rank 1 on host host2 uses interface br0" in job.err


@CLUSTER
def test_a_host_without_the_named_interface_stops_the_job(launch):
    job = launch("join().barrier()", "--interface", "ib0").finish()
    assert job.returncode == 1
    assert "UCOMM_INTERFACE=ib0 matches no interface of host host" in job.err.splitlines()[-1]


@CLUSTER
def test_ranks_with_different_versions_stop_the_job(two_networks):
    job = {"UCOMM_STORE": "192.0.2.1:29400", "UCOMM_SIZE": "2", "UCOMM_TOKEN": "secret"}
    codes = "join()", "import ucomm._util.version as own; own.VERSION = '9.9'; join()"
    ranks = [
        two_networks.start(
            rank, sys.executable, two_networks.script(code), env=job | {"UCOMM_RANK": str(rank)}
        )
        for rank, code in enumerate(codes)
    ]
    for rank in ranks:
        assert "rank 1 on host host1 has ucomm 9.9" in rank.finish().err


@CLUSTER
def test_a_clusters_own_ucx_carries_a_job(launch):
    code = f"""
    import numpy as np
    from ucomm._util import proc_maps
    from ucomm.core.ucx import loader, worker_settings
    loaded = proc_maps.mapped_libraries("libuc")
    assert loaded and all(path.startswith({str(OWN_UCX.resolve())!r}) for path in loaded), loaded
    assert worker_settings._has_rdma_module()
    values = np.arange(1e6)
    assert np.array_equal(comm.allreduce(values * comm.rank), values * 6)
    assert np.array_equal(comm.split_by_host().allreduce(values), values * 2)
    window = comm.allocate_window(1, int)
    window.fence()
    window.put(np.array([comm.rank]), after)
    window.fence()
    assert window.array[0] == before
    """
    job = launch(RING + code, hosts="host1:2,host2:2", UCOMM_UCX_DIR=str(OWN_UCX))
    assert lines(job.succeed()) == RING_ON_TWO_HOSTS


def test_nccl_is_given_the_interface_of_a_job_on_several_hosts():
    code = "print(comm._team.job.nccl_interface())"
    with Network(2) as network:
        ranks = network.start_job([0, 1], code, limit=60)
        assert [each.succeed() for each in ranks] == ["eth0\n"] * 2
