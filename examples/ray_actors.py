"""Ray actors as the ranks of a job: Ray places and calls them, and ucomm carries their arrays.

    python examples/ray_actors.py     # on the cluster that RAY_ADDRESS names, or on a new one

Each actor holds some rows of a least-squares problem, and all of them get its solution.
"""

import os

import numpy as np
import ray

import ucomm
from ucomm.bootstrap import Store

ACTORS, ROWS, COLUMNS = 3, 1000, 4


@ray.remote
class Rank:
    def open_store(self) -> tuple[str, str]:
        self.store = Store.serve(f"{ray.util.get_node_ip_address()}:0")
        return self.store.address, self.store.token

    def join(self, address: str, token: str, rank: int, size: int) -> None:
        self.comm = ucomm.init(store=address, token=token, rank=rank, size=size)

    def solve(self) -> np.ndarray:
        rng = np.random.default_rng(self.comm.rank)
        x = rng.normal(size=(ROWS, COLUMNS))
        y = x @ np.arange(COLUMNS) + rng.normal(size=ROWS)
        return np.linalg.solve(*self.comm.allreduce([x.T @ x, x.T @ y]))


def main() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=False)
    actors = [Rank.remote() for _ in range(ACTORS)]
    address, token = ray.get(actors[0].open_store.remote())
    # A collective call goes to every actor before any of them is waited for.
    ray.get([actor.join.remote(address, token, rank, ACTORS) for rank, actor in enumerate(actors)])
    for rank, solution in enumerate(ray.get([actor.solve.remote() for actor in actors])):
        print(f"rank {rank}: {solution.round(6).tolist()}")


if __name__ == "__main__":
    main()
