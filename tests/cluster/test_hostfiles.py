"""Lists of hosts, as people write them, and the ranks that each host gets."""

import pytest

from ucomm.bootstrap.launcher import hostfile
from ucomm.errors import ConfigError
from ucomm.run import main


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "hostfile"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return hostfile.read_hostfile(str(path))

    return read


def described(found):
    return " ".join(f"{host.name}*{host.slots}" for host in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a slots=4\nb slots=2 max_slots=8\n", "a*4 b*2"),
        ("a:4\nb:2", "a*4 b*2"),
        ("a\na\nb\na\n", "a*1 a*1 b*1 a*1"),
        ("# nodes\n\n  a\tslots = 4  # fast\n \t\n#b\nc cpu=2#x\n", "a*4 c*2"),
        ("a max-slots=3\nb 2\nc SLOTS=0\nd:", "a*3 b*2 c*0 d*1"),
        ("a:2\r\nb\r\n", "a*2 b*1"),
        ("a:2\rb\r", "a*2 b*1"),
        ("a\u00a0slots=2\n", "a*2"),
        ("node-1.example.org.:2\n10.0.0.1:3\n", "node-1.example.org.*2 10.0.0.1*3"),
        ("[2001:db8::1]:4\n2001:DB8::2 slots=2\n[::1]", "2001:db8::1*4 2001:db8::2*2 ::1*1"),
        (
            "cn[08-10] slots=2\nr[1-2]n[1,3]-ib",
            "cn08*2 cn09*2 cn10*2 r1n1-ib*1 r1n3-ib*1 r2n1-ib*1 r2n3-ib*1",
        ),
        ("cn[9-10,12]:2,gpu1\n", "cn9*2 cn10*2 cn12*2 gpu1*1"),
        ("a 4 all.q@a UNDEFINED\nb 2 all.q@b 0,0:0,1\nc 1 long.q <NULL>\n", "a*4 b*2 c*1"),
        ("fe80::1%eth0 slots=2\n", "fe80::1%eth0*2"),
        ("me@a:2\nb:2 user=you\nme@[2001:db8::1]:3", "me@a*2 you@b*2 me@2001:db8::1*3"),
    ],
)
def test_hostfiles_are_read_as_they_are_meant(read, text, expected):
    assert described(read(text)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
def test_the_encoding_does_not_matter(read, encoding):
    assert described(read("a:2 # café\r\nb\r\n".encode(encoding))) == "a*2 b*1"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("a slots=four", "not 'four'"),
        ("a:-1", "not '-1'"),
        ("a:2.5", "not '2.5'"),
        ("a slots=", "not ''"),
        ("a:99999999999", "from 0 to 65536"),
        ("a slot_count=2", "'slot_count=2' is not understood"),
        ("a b", "'b' is not understood"),
        ("a,b", "no host name"),
        ("a:2 slots=3", "twice"),
        ("a slots=4 max_slots=2", "above max_slots"),
        ("a:2:ifhn=a-ib", "use --interface"),
        ("-v", "no host name"),
        ("-v@a", "no user name"),
        ("a;b", "no host name"),
        ("node[1-4", "no host name"),
        ("node[4-1]", "'4-1' is no number, or range"),
        ("node[1,,2]", "'' is no number, or range"),
        ("n[1-9999999]", "more than 65536 numbers"),
        ("n[1-9999]c[1-9999]", "more than 1048576 hosts"),
        ("4", "no host name"),
        (":4", "no host name"),
        ("2001:db8:0:0:0:0:0:1:4", "'[address]:4'"),
    ],
)
def test_a_bad_line_is_quoted_with_its_number(read, line, reason):
    with pytest.raises(ConfigError) as caught:
        read(f"# first\r\n\r\n{line}\r\nb\r\n")
    assert f"hostfile, line 3: {line!r}: " in str(caught.value) and reason in str(caught.value)


@pytest.mark.parametrize(
    ("listed", "size", "layout"),
    [
        ("a:2, b:2", 4, {"a": [0, 1], "b": [2, 3]}),
        ("a:2,b:2,", 1, {"a": [0]}),
        ("a,b,a", 3, {"a": [0, 2], "b": [1]}),
        ("a[1,3]:2,b", 5, {"a1": [0, 1], "a3": [2, 3], "b": [4]}),
        ("a\nb a", 3, {"a": [0, 2], "b": [1]}),
        ("a 2 b 1", 3, {"a": [0, 1], "b": [2]}),
        ("a,b,c", 7, {"a": [0, 1, 2], "b": [3, 4], "c": [5, 6]}),
        ("a:2,b:1,c:0", 6, {"a": [0, 1, 2, 3], "b": [4, 5]}),
        ("a,b max_slots=1", 4, {"a": [0, 1, 2], "b": [3]}),
    ],
)
def test_ranks_fill_the_slots_in_order_and_then_spread_in_proportion(listed, size, layout):
    assert hostfile.map_ranks(hostfile.parse_hosts(listed), size) == layout


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--hosts a:x", "bad host 'a:x'"),
        ("--hosts ,", "is empty"),
        ("--hosts a:0", "0 slots"),
        ("--hosts a:max_slots=2 -n 3", "room for only 2 of 3 ranks"),
        ("--hostfile /absent", "cannot read hostfile '/absent'"),
        ("--hostfile /dev/null", "names no host"),
        ("--hostfile /dev/zero", "larger than 16 MiB"),
        ("--hosts a --hostfile b", "only one of"),
        ("--hosts a --store a", "not 'host:port'"),
        ("-n 1 --ssh ssh", "needs --hosts"),
        ("-n 1 --store a:1", "--store needs --nnodes"),
        ("-n 1 --env UCOMM_ABSENT", "a variable that is set"),
        ("-n 1 --nnodes 2", "--node-rank and --store"),
        ("-n 1 --nnodes 2 --node-rank 2 --store a:1", "from 0 to 1, not '2'"),
        ("-n 1 --nnodes 2 --node-rank 1 --store a:0", "fixed port"),
        ("-n 1 --nnodes 2 --node-rank 1 --store a:1", "set UCOMM_TOKEN"),
    ],
)
def test_a_bad_command_line_is_explained(capfd, monkeypatch, line, text):
    monkeypatch.delenv("UCOMM_TOKEN", raising=False)
    assert main([*line.split(), "-c", "pass"]) == 2
    assert text in capfd.readouterr().err


def test_a_list_of_this_host_alone_stays_on_loopback(start):
    code = "import os; print(os.environ['UCOMM_STORE'].partition(':')[0])"
    flags = "--ssh", "false", "--hosts", "localhost:2,[::1]"
    assert start("-m", "ucomm.run", *flags, "-c", code).succeed() == "127.0.0.1\n" * 3
