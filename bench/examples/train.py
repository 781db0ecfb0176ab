"""`examples/train.py` with mpi4py. The gradients are concatenated for one `Allreduce`."""

import numpy as np
from mpi4py import MPI

from bench.examples import original

model = original("train")
comm = MPI.COMM_WORLD
digits = model.load_digits()
images, targets = digits.data / 16, np.eye(model.CLASSES)[digits.target]
shuffler = np.random.default_rng(0)
test, train = np.split(shuffler.permutation(len(images)), [model.TEST_IMAGES])
weights = comm.bcast(model.random_weights(np.random.default_rng(1)) if comm.rank == 0 else None)

sizes = [array.size for array in weights.values()]
flat = np.empty(sum(sizes))
sums = np.split(flat, np.cumsum(sizes)[:-1])

for epoch in range(1, model.EPOCHS + 1):
    shuffler.shuffle(train)
    for batch in np.split(train, range(model.BATCH, len(train), model.BATCH)):
        mine = batch[comm.rank :: comm.size]
        grads = model.gradients(weights, images[mine], targets[mine], 1 / len(batch))
        np.concatenate([grad.ravel() for grad in grads.values()], out=flat)
        comm.Allreduce(MPI.IN_PLACE, flat)
        for array, total in zip(weights.values(), sums, strict=True):
            array -= model.LEARNING_RATE * total.reshape(array.shape)
    if comm.rank == 0 and epoch % 5 == 0:
        print(f"epoch {epoch:2}:", model.evaluate(weights, images[train], targets[train]))

if comm.rank == 0:
    print("test:", model.evaluate(weights, images[test], targets[test]))
