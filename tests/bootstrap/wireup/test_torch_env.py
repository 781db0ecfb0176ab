"""Which of PyTorch's rendezvous the job's store serves."""

import atexit
import os
import sys

import pytest

from ucomm.bootstrap.launcher.rank_environment import Node, add_launcher_variables
from ucomm.bootstrap.wireup.torch_env import prefer_job_store


@pytest.mark.parametrize(
    ("url", "chosen", "changed", "store"),
    [
        ("env://", {}, {}, "job"),
        ("env://", {"MASTER_PORT": "8"}, {}, "job"),
        ("env://", {}, {"MASTER_ADDR": ""}, "job"),
        ("tcp://127.0.0.1:7?rank=1", {}, {}, "job"),
        ("tcp://127.0.0.1:8?rank=1", {}, {}, "torch"),
        ("file:///store", {}, {}, "torch"),
        ("env://", {"MASTER_ADDR": "127.0.0.1"}, {}, "torch"),
        ("env://", {}, {"MASTER_PORT": "8"}, "torch"),
        ("env://", {}, {"WORLD_SIZE": "3"}, "torch"),
        ("env://", {}, {"TORCHELASTIC_RUN_ID": "none"}, "torch"),
    ],
)
def test_only_the_launchers_variables_lead_to_the_job(monkeypatch, url, chosen, changed, store):
    environment = {"UCOMM_STORE": "127.0.0.1:6", "UCOMM_RANK": "1", **chosen}
    add_launcher_variables(environment, chosen, Node(0, 1, "127.0.0.1", 7), [0, 1], 2)
    monkeypatch.setattr(os, "environ", environment | changed)
    monkeypatch.setattr(atexit, "register", lambda *_: None)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    handlers = dict.fromkeys(["env", "tcp", "file"], lambda url: "torch")
    prefer_job_store(handlers, lambda url: "job")
    assert handlers[url.partition(":")[0]](url) == store
