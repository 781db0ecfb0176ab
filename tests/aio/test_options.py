"""``init``, what can be asked about UCX, and the public names."""

import os
import pickle
import re
from pathlib import Path

import pytest
from support.endpoints import in_loop, pair

import ucomm
from ucomm import aio

FUNCTIONS = """
    continuous_ucx_progress create_endpoint create_endpoint_from_worker_address create_listener
    fence flush get_active_transports get_address get_config get_endpoint get_ucp_context_info
    get_ucp_worker_info get_ucx_address_from_buffer get_ucx_version get_worker_address init
    progress recv register_am_allocator reset stop_notifier_thread
"""
EXCEPTIONS = """
    UCXBaseException UCXCanceled UCXCanceledError UCXCloseError UCXConfigError UCXConnectionReset
    UCXConnectionResetError UCXEndpointTimeoutError UCXError UCXExceedsLimitError
    UCXMessageTruncatedError UCXMsgTruncated UCXNotConnected UCXNotConnectedError UCXRejectedError
    UCXTimedOutError UCXUnreachable UCXUnreachableError UCXWarning
"""
ATTRIBUTES = {
    "Endpoint": """
        abort alive am_probe am_recv am_send close close_after_n_recv closed cuda_support flush
        recv recv_future recv_multi recv_obj recv_with_handle send send_multi send_obj
        set_close_callback stream_recv stream_send tag_probe transport ucx_info
    """,
    "Listener": "active_clients close closed ip port",
    "TagProbeResult": "",
}


def test_the_public_names_are_these_documented_and_in_the_manual():
    names = [*FUNCTIONS.split(), *EXCEPTIONS.split(), *ATTRIBUTES]
    assert sorted(aio.__all__) == sorted([*names, "ConfigError", "UCXAddress", "exceptions"])
    assert aio.exceptions.__all__ == EXCEPTIONS.split()
    things = {name: getattr(aio, name) for name in aio.__all__}
    for kind, attributes in ATTRIBUTES.items():
        assert [name for name in dir(things[kind]) if name[0] != "_"] == attributes.split()
        things |= {name: getattr(things[kind], name) for name in attributes.split()}
    things["length"] = aio.UCXAddress.length
    assert [name for name, thing in things.items() if not thing.__doc__] == []
    page = (Path(__file__).parents[2] / "docs" / "asyncio.md").read_text()
    assert set(things) - set(re.findall(r"\w+", page)) == set()


@pytest.mark.parametrize("name", EXCEPTIONS.split()[:-1])
def test_exceptions_are_ucomms_and_pickle(name):
    error = pickle.loads(pickle.dumps(getattr(aio, name)("text")))
    assert isinstance(error, ucomm.Error) and isinstance(error, aio.UCXBaseException)
    assert str(error) == "text"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"NO_SUCH": "1"}, "NO_SUCH"),
        ({"TCP_NO_SUCH": "1"}, "TCP_NO_SUCH"),
        ({"tls": "tcp"}, "'tls'"),
        ({"TLS": ["tcp"]}, "TLS"),
        ({"TLS": "a\0b"}, "TLS"),
        ({"TLS": "pigeon"}, "TLS='pigeon'"),
        ({"RNDV_THRESH": "much"}, "RNDV_THRESH='much'"),
        ({"TCP_TX_SEG_SIZE": "much"}, "TCP_TX_SEG_SIZE='much'"),
        ({"SEG_SIZE": "much"}, "SEG_SIZE='much'"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, text):
    environment = dict(os.environ)
    with pytest.raises(ucomm.ConfigError, match=re.escape(text)) as caught:
        aio.init(options)
    assert isinstance(caught.value, aio.UCXConfigError) and dict(os.environ) == environment
    aio.init()


def test_options_override_the_environment_unless_it_takes_precedence(monkeypatch):
    monkeypatch.setenv("UCX_RNDV_THRESH", "4096")
    assert re.search("4096|4K", aio.get_config()["RNDV_THRESH"])
    for precedence, expected in (False, "8192"), (True, "4096"):
        aio.init({"RNDV_THRESH": 8192}, precedence, progress_mode="blocking")
        assert aio.get_config()["RNDV_THRESH"] == expected
        assert os.environ["UCX_RNDV_THRESH"] == "4096"
        aio.reset()
    with pytest.raises(ucomm.ConfigError, match="'eager'"):
        aio.init(progress_mode="eager")


@in_loop
async def test_what_ucx_says_of_itself():
    assert aio.get_ucx_version() >= (1, 19, 0)
    assert tuple(map(int, aio.__ucx_version__.split("."))) == aio.get_ucx_version()
    assert aio.__version__ == ucomm.__version__
    assert {"self", "sysv", "tcp"} <= aio.get_active_transports()
    assert aio.get_config()["TLS"] == "all" and aio.get_config()["MM_ERROR_HANDLING"] == "y"
    assert "UCP context" in aio.get_ucp_context_info() and "UCP worker" in aio.get_ucp_worker_info()
    aio.init({"TLS": "tcp"}, max_message_size=5)
    assert aio.get_active_transports() == {"tcp"}
    client, server = await pair()
    assert (client.max_message_size, server.max_message_size) == (5, 5)
    await client.send(b"x")
    await aio.flush()
    assert server.tag_probe()
    assert "by tcp" in client.ucx_info() and "UCP worker" in client.ucx_info()
    aio.reset()
    assert client.ucx_info() == repr(client)
