"""What a stranger gains who can read or write the store through which the ranks are invited."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ucomm import ConfigError
from ucomm._util import session_dir
from ucomm.bootstrap.wireup.torch_rounds import Follower, Leader

TEXT = "192.0.2.1:29400"
REMEDY = r".*UCOMM_TOKEN .* UCOMM_JOBS_DIR"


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

    def at_home(name, rank, store=store):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        return Follower(store, rank, 2, "a note") if rank else Leader(store, 2)

    return at_home


def invite(leader, *followers):
    assert not any([follower.poll() for follower in followers])
    assert leader.gather(None) == ["a note"]
    leader.invite(TEXT)


def test_each_round_has_a_new_token_that_is_never_posted(at_home, store):
    tokens = set()
    for _ in range(2):
        leader, follower = at_home("a", 0), at_home("a", 1)
        invite(leader, follower)
        assert (follower.poll(), follower.token) == (TEXT, leader.token)
        tokens.add(leader.token)
        posted = b"".join(store.values())
        assert leader.token.encode() not in posted and bytes.fromhex(leader.token) not in posted
    assert len(tokens) == 2


def test_the_token_does_not_follow_from_the_store_alone(at_home):
    leader, stranger = at_home("a", 0), at_home("stranger", 1)
    stranger.poll()
    assert stranger.round == leader.round and stranger.token != leader.token


@pytest.mark.parametrize("tokens", [("", ""), ("mine", ""), ("", "mine"), ("mine", "yours")])
def test_ranks_without_a_common_secret_are_told_the_remedy(at_home, store, monkeypatch, tokens):
    sides = []
    for rank, token in enumerate(tokens):
        monkeypatch.setenv("UCOMM_TOKEN", token)
        sides.append(at_home("a" if any(tokens) else f"home{rank}", rank))
    with pytest.raises(ConfigError, match=f"rank 1 has not proven{REMEDY}") as caught:
        invite(*sides)
    assert not any(key.endswith("reply") for key in store)
    sides[0].close(str(caught.value))
    with pytest.raises(ConfigError, match=REMEDY):
        sides[1].poll()


def test_a_stranger_cannot_pose_as_rank_0(at_home, store):
    follower, stranger = at_home("a", 1), at_home("stranger", 0)
    follower.poll()
    stranger._nonces[1] = follower._nonce  # which anybody can read
    stranger.invite(TEXT)
    with pytest.raises(ConfigError, match=f"rank 0 has not proven{REMEDY}"):
        follower.poll()


def test_an_altered_address_is_refused(at_home, store):
    leader, follower = at_home("a", 0), at_home("a", 1)
    invite(leader, follower)
    key = f"{leader.round}/1/reply"
    store[key] = store[key].replace(b"192.0.2.1", b"192.0.2.9")
    with pytest.raises(ConfigError, match="rank 0 has not proven"):
        follower.poll()


@pytest.mark.parametrize(
    "alter", [lambda _: b"", lambda _: b"\xff", lambda answer: answer.replace(b"a note", b"a lie")]
)
def test_an_altered_answer_is_refused(at_home, store, alter):
    leader = at_home("a", 0)
    at_home("a", 1).poll()
    store[f"{leader.round}/1"] = alter(store[f"{leader.round}/1"])
    with pytest.raises(ConfigError, match="rank 1 has not proven"):
        leader.gather(None)


def test_neither_side_accepts_a_recording_of_an_earlier_round(at_home, store):
    earlier = at_home("a", 0)
    invite(earlier, at_home("a", 1))
    recording = dict(store)

    del store[earlier.round]
    follower = at_home("a", 1)
    follower.poll()
    store.update(recording)
    with pytest.raises(ConfigError, match="rank 0 has not proven"):
        follower.poll()

    leader = at_home("a", 0)
    store[f"{leader.round}/1"] = recording[f"{earlier.round}/1"]
    with pytest.raises(ConfigError, match="rank 1 has not proven"):
        leader.gather(None)


def test_an_answer_that_is_copied_from_the_store_of_another_job_is_refused(at_home, store):
    other = OpenStore()
    store.port, other.port = 29500, 29501
    leader = at_home("a", 0)
    other.update(store)
    at_home("a", 1, other).poll()
    store.update(other)
    with pytest.raises(ConfigError, match="rank 1 has not proven"):
        leader.gather(None)


def test_a_restarted_rank_moves_on_from_the_round_of_a_killed_rank_0(at_home):
    killed, follower = at_home("a", 0), at_home("a", 1)
    assert follower.poll() is None and follower.round == killed.round
    leader = at_home("a", 0)
    invite(leader, follower)
    assert (follower.poll(), follower.token) == (TEXT, leader.token)


def test_a_given_token_needs_no_shared_home(at_home, monkeypatch, tmp_path):
    monkeypatch.setenv("UCOMM_TOKEN", "mine")
    leader, follower = at_home("a", 0), at_home("b", 1)
    invite(leader, follower)
    assert (follower.poll(), follower.token) == (TEXT, leader.token)
    assert not list(tmp_path.iterdir())


def test_on_one_host_a_home_that_cannot_be_written_does_no_harm(at_home, tmp_path):
    (tmp_path / "a file").touch()
    leader, follower = at_home("a file", 0), at_home("a file", 1)
    invite(leader, follower)
    assert follower.poll() == TEXT


def test_ranks_that_race_make_one_private_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("UCOMM_JOBS_DIR", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        secrets = set(pool.map(lambda _: session_dir.user_secret(), range(8)))
    (file,) = tmp_path.glob("*/*")
    assert secrets == {(file.read_bytes(), str(file))} and file.stat().st_mode & 0o777 == 0o600
