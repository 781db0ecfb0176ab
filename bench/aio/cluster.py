"""Times some work on a Dask cluster of two worker processes: ``cluster.py PROTOCOL``."""

import json
import logging
import sys
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from distributed import Client, LocalCluster, wait

SAMPLES = 3
ROWS = 2_000_000


def cases(client):
    """Each returns whether its result is right."""
    first, second = client.scheduler_info()["workers"]
    grid = da.random.default_rng(0).random((6000, 6000), chunks=(1500, 6000)).persist()
    total = grid.sum().compute()
    rows = da.random.default_rng(0).integers(0, 1000, (ROWS, 2), chunks=(ROWS // 8, 2))
    table = dd.from_dask_array(rows, columns=["key", "value"]).persist()
    block = client.submit(np.ones, 32 << 20, workers=[first])
    wait([grid, table, block])

    def move():
        own = client.submit(np.asarray, block, workers=[first], pure=False)
        return client.submit(len, own, workers=[second]).result() == 32 << 20

    return {
        "50 tasks, one at a time": lambda: all(
            client.submit(abs, -n, pure=False).result() == n for n in range(50)
        ),
        "256 MiB between workers": move,
        "transpose and sum, 288 MB": lambda: np.isclose((grid + grid.T).sum().compute(), 2 * total),
        "shuffle, 2 million rows": lambda: (
            table.shuffle("key", force=True).map_partitions(len).compute().sum() == ROWS
        ),
    }


def main(protocol):
    dask.config.set({"distributed.worker.profile.enabled": False})
    samples = {}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            protocol=protocol,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        for name, case in cases(client).items():
            seconds = []
            for _ in range(SAMPLES + 1):
                began = time.perf_counter()
                if not case():
                    sys.exit(f"the result of {name!r} is wrong")
                seconds.append(time.perf_counter() - began)
            samples[name] = seconds[1:]
    print(json.dumps(samples))


if __name__ == "__main__":
    main(sys.argv[1])
