"""Joins many simulated ranks to one store, and measures what each costs.

    python -m support.crowd 128 2048        (from tests/)

A client is a thread that runs a rank's real rendezvous, but starts no UCX. The store runs in a
process of its own.
"""

import json
import os
import resource
import socket
import struct
import sys
import threading
import time

from ucomm.bootstrap import Store
from ucomm.bootstrap.store.daemon import start_store_process
from ucomm.runtime import rendezvous

RANKS_PER_HOST = 8
_ADDRESS_BYTES = 300  # about what UCX's take


def _bytes_moved(descriptor):
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    return sum(struct.unpack_from("QQ", facts, 120))  # acknowledged, and received


def measure(size):
    """Seconds and bytes for each client of a ring, until it has its neighbour's address."""
    own = threading.local()
    rendezvous.host_identity = lambda: f"host-{own.rank // RANKS_PER_HOST:06}"
    address = start_store_process("127.0.0.1:0", "token")
    joined = [None] * size
    published = threading.Barrier(size, timeout=240)

    def join(rank):
        own.rank = rank
        meeting = rendezvous.Rendezvous(Store(address, "token"), rank, size, time.monotonic() + 240)
        job_map = meeting.agree_on_map(rendezvous.Timeouts(600, 600), True)
        assert job_map.hosts[rank] == rank // RANKS_PER_HOST and len(job_map.hosts) == size
        meeting.publish_address(b"%*d" % (_ADDRESS_BYTES, rank))
        line = meeting.monitor.detach_liveness_socket()
        published.wait()  # or how often a look-up is repeated would depend on the machine's load
        while (found := meeting.address_of((job_map.job, (rank + 1) % size))) is None:
            pass
        assert int(found) == (rank + 1) % size
        joined[rank] = meeting, line

    threads = [threading.Thread(target=join, args=[rank], daemon=True) for rank in range(size)]
    began = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seconds = time.monotonic() - began
    moved = 0
    for meeting, line in joined:
        moved += sum(map(_bytes_moved, [line, *(c._socket.fileno() for c in meeting.store._idle)]))
    for meeting, line in joined:
        os.close(line)
        meeting.close()
    return {"clients": size, "seconds": seconds / size, "bytes": moved / size}


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(10)  # or thousands of threads would keep waking to ask for the GIL
    threading.stack_size(256 << 10)
    for size in sys.argv[1:]:
        print(json.dumps(measure(int(size))), flush=True)
