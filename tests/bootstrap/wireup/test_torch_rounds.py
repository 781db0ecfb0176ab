"""What a stranger gains who can read or write the store through which the ranks are invited."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from ucomm import ConfigError
from ucomm._util import session_dir
from ucomm.bootstrap.wireup.store_exchange import token_to_use
from ucomm.bootstrap.wireup.torch_rounds import Follower, Leader

TEXT = "the job's token"


class OpenStore(dict):
    """As much of PyTorch's as a round uses, if nobody has to wait."""

    def set(self, key, value):
        self[key] = value.encode() if isinstance(value, str) else value

    def check(self, keys):
        return all(key in self for key in keys)

    def wait(self, keys, timeout):
        assert self.check(keys)


@pytest.fixture
def store():
    return OpenStore()


@pytest.fixture
def at_home(store, tmp_path, monkeypatch):
    """Make a rank of two, with a home of the given name."""
    monkeypatch.delenv("UCOMM_TOKEN", raising=False)
    monkeypatch.delenv("UCOMM_JOBS_DIR", raising=False)
    monkeypatch.setattr(session_dir, "SHARED_FILE_SYSTEMS", set())

    def at_home(name, rank, is_shared=False):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        kinds = {session_dir.file_system_of(str(tmp_path))} if is_shared else set()
        monkeypatch.setattr(session_dir, "SHARED_FILE_SYSTEMS", kinds)
        return Follower(store, rank, 2, False) if rank else Leader(store, 2, False)

    return at_home


def invite(leader, *followers):
    assert not any([follower.poll() for follower in followers])
    leader.gather(None)
    leader.invite(TEXT)


@pytest.mark.parametrize(
    ("homes", "shared"),
    [("ab", (False, False)), ("aa", (True, True)), ("aa", (False, True)), ("aa", (True, False))],
    ids=["separate homes", "a shared home", "served by rank 0", "served by rank 1"],
)
def test_only_the_rank_can_read_its_invitation(at_home, store, homes, shared):
    leader, follower = map(at_home, homes, (0, 1), shared)
    invite(leader, follower)
    assert follower.poll() == TEXT
    posted = b"".join(store.values())
    assert TEXT.encode() not in posted and TEXT.encode().hex().encode() not in posted


def test_a_rank_whose_answer_is_replaced_says_so(at_home):
    leader, follower = at_home("a", 0), at_home("b", 1)
    invite(leader, follower, at_home("stranger", 1))
    with pytest.raises(ConfigError, match="another claims to be rank 1"):
        follower.poll()


def test_an_altered_reply_is_refused(at_home, store):
    leader, follower = at_home("a", 0), at_home("b", 1)
    invite(leader, follower)
    (key,) = (key for key in store if key.endswith("reply"))
    store[key] = store[key][:-1] + bytes([store[key][-1] ^ 1])
    with pytest.raises(ConfigError, match="altered"):
        follower.poll()


def test_with_a_shared_home_a_stranger_gets_no_invitation(at_home, store):
    leader = at_home("a", 0, is_shared=True)
    with pytest.raises(
        ConfigError, match=r"rank 1 has not proven .* UCOMM_JOBS_DIR .* UCOMM_TOKEN"
    ):
        invite(leader, at_home("stranger", 1))
    assert not any(key.endswith("reply") for key in store)


def test_with_a_shared_home_a_stranger_cannot_pose_as_rank_0(at_home):
    follower = at_home("a", 1, is_shared=True)
    invite(at_home("stranger", 0), follower)
    with pytest.raises(ConfigError, match="rank 0 has not proven"):
        follower.poll()


def test_a_given_token_needs_no_shared_home_and_is_never_exchanged_for_another(
    at_home, monkeypatch, tmp_path
):
    monkeypatch.setenv("UCOMM_TOKEN", "mine")
    leader, follower = at_home("a", 0, is_shared=True), at_home("b", 1, is_shared=True)
    invite(leader, follower)
    assert follower.poll() == TEXT and not list(tmp_path.iterdir())
    assert token_to_use("-", may_be_forged=True) == "mine"
    with pytest.raises(ConfigError, match="but rank 0 has not"):
        token_to_use("a stranger's", may_be_forged=True)


def test_a_home_that_cannot_be_written_does_no_harm(at_home, tmp_path):
    (tmp_path / "a file").touch()
    leader, follower = at_home("a file", 0), at_home("a file", 1)
    invite(leader, follower)
    assert follower.poll() == TEXT


@pytest.mark.parametrize(
    "answer", [b"\xff", b"7", b'[1, ""]', b'["", ""]', json.dumps(["00" * 287 + "01", ""]).encode()]
)
def test_a_malformed_answer_is_named(at_home, store, answer):
    leader = at_home("a", 0)
    store[f"{store['ucomm/round'].decode()}/1"] = answer
    with pytest.raises(ConfigError, match=r"of rank 1 .*malformed"):
        invite(leader)


def test_ranks_that_race_make_one_private_secret(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        secrets = set(pool.map(session_dir.user_secret, [str(tmp_path)] * 8))
    (file,) = tmp_path.iterdir()
    assert secrets == {file.read_bytes()} and file.stat().st_mode & 0o777 == 0o600


def test_the_innermost_mount_tells_the_file_system():
    assert session_dir.file_system_of("/proc/self/fd") == "proc"
    assert session_dir.file_system_of("/procession") == session_dir.file_system_of("/")
