"""Training that goes on when ranks die.

    ucomm.run -n 4 --keep-going examples/elastic.py --kill 2

The model is that of train.py. Every rank holds all the weights, so the survivors only have to
agree on a step to go on from, and they reach the same model as if nobody had died.
"""

import argparse
import os
import signal

import numpy as np
from sklearn.datasets import load_digits
from train import BATCH, EPOCHS, LEARNING_RATE, TEST_IMAGES, evaluate, gradients, random_weights

import ucomm

FATAL_STEP = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill", type=int, metavar="RANK", help="a rank that kills itself midway")
    victim = parser.parse_args().kill

    pixels, labels = load_digits(return_X_y=True)
    images, targets = pixels / 16, np.eye(labels.max() + 1)[labels]
    shuffler = np.random.default_rng(0)
    test, train = np.split(shuffler.permutation(len(images)), [TEST_IMAGES])
    epochs = [shuffler.permutation(train) for _ in range(EPOCHS)]
    batches = [order[at : at + BATCH] for order in epochs for at in range(0, len(order), BATCH)]

    comm = world = ucomm.world()
    step, weights = 0, random_weights(np.random.default_rng(1))
    while True:
        try:
            # A death can end a step on some ranks only, so all take the state of the furthest.
            steps = comm.allgather(step)
            step, weights = comm.bcast((step, weights), root=steps.index(max(steps)))
            while step < len(batches):
                if world.rank == victim and step == FATAL_STEP:
                    os.kill(os.getpid(), signal.SIGKILL)
                mine = batches[step][comm.rank :: comm.size]
                scale = comm.size / len(batches[step])
                grads = gradients(weights, images[mine], targets[mine], scale)
                for name, grad in comm.allreduce(grads, op="mean").items():
                    weights[name] -= LEARNING_RATE * grad
                step += 1
            break
        except ucomm.RankFailedError as error:
            comm = comm.shrink()
            if comm.rank == 0:
                print(f"step {step}: {error}; going on with {comm.size} ranks")

    if comm.rank == 0:
        print(f"test: {evaluate(weights, images[test], targets[test])}")


if __name__ == "__main__":
    main()
