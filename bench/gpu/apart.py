"""Runs a rank as if it had a GPU of its own: ``-m bench.gpu.apart SCRIPT|-m MODULE ARGUMENTS...``.

NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts. So does ucomm.
"""

import os
import sys


def main() -> None:
    own = {"NCCL_HOSTID": f"host{os.environ['UCOMM_RANK']}"}
    on_loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | own | on_loopback)


if __name__ == "__main__":
    main()
