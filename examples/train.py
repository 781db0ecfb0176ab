"""Data-parallel training of a small network on scikit-learn's handwritten digits.

    ucomm.run -n 4 examples/train.py
    ucomm.run -n 4 --gpus all examples/train.py --device cuda

Each rank takes its share of every batch, and one allreduce averages all the gradients, so any
number of ranks trains the same model. On a GPU the arrays are CuPy's, and nothing else changes.
"""

import argparse
import importlib

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import ucomm

Floats = NDArray[np.float64]
Weights = dict[str, Floats]

PIXELS, HIDDEN, CLASSES = 64, 128, 10
TEST_IMAGES = 360
EPOCHS, BATCH, LEARNING_RATE = 30, 64, 0.3


def random_weights(rng: np.random.Generator) -> Weights:
    return {
        "w1": rng.normal(0, PIXELS**-0.5, (PIXELS, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)),
        "b2": np.zeros(CLASSES),
    }


def forward(weights: Weights, images: Floats) -> tuple[Floats, Floats]:
    """The hidden layer, and the probability of each digit."""
    hidden = np.maximum(images @ weights["w1"] + weights["b1"], 0)
    scores = hidden @ weights["w2"] + weights["b2"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradients(weights: Weights, images: Floats, targets: Floats, scale: float) -> Weights:
    """The gradient of `scale` times the cross-entropy summed over the images."""
    hidden, probabilities = forward(weights, images)
    score_error = scale * (probabilities - targets)
    hidden_error = (score_error @ weights["w2"].T) * (hidden > 0)
    return {
        "w1": images.T @ hidden_error,
        "b1": hidden_error.sum(axis=0),
        "w2": hidden.T @ score_error,
        "b2": score_error.sum(axis=0),
    }


def evaluate(weights: Weights, images: Floats, targets: Floats) -> str:
    _, probabilities = forward(weights, images)
    loss = -np.log((probabilities * targets).sum(axis=1)).mean().item()
    accuracy = np.equal(probabilities.argmax(axis=1), targets.argmax(axis=1)).mean().item()
    return f"loss {loss:.6f}, accuracy {accuracy:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on all ranks.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    options = parser.parse_args()
    to_device = importlib.import_module("cupy" if options.device == "cuda" else "numpy").asarray

    comm = ucomm.world()
    pixels, labels = load_digits(return_X_y=True)
    images, targets = to_device(pixels / 16), to_device(np.eye(CLASSES)[labels])
    shuffler = np.random.default_rng(0)  # the same seed, so all ranks see the same batches
    test, train = np.split(shuffler.permutation(len(images)), [TEST_IMAGES])

    initial = random_weights(np.random.default_rng(1)) if comm.rank == 0 else {}
    weights = comm.bcast({name: to_device(array) for name, array in initial.items()})

    for epoch in range(1, options.epochs + 1):
        shuffler.shuffle(train)
        for start in range(0, len(train), BATCH):
            batch = train[start : start + BATCH]
            mine = batch[comm.rank :: comm.size]
            # Scaling by the average share keeps the mean exact when the shares are unequal.
            grads = gradients(weights, images[mine], targets[mine], comm.size / len(batch))
            comm.allreduce(grads, op="mean", out=grads)
            for name, grad in grads.items():
                weights[name] -= LEARNING_RATE * grad
        if comm.rank == 0 and epoch % 5 == 0:
            print(f"epoch {epoch:2}: {evaluate(weights, images[train], targets[train])}")

    if comm.rank == 0:
        print(f"test: {evaluate(weights, images[test], targets[test])}")
        for name, count in comm.counters().items():
            if name.startswith("allreduce.") and count:
                print(f"{name}: {count} calls")
            elif name in ("cuda.direct_bytes", "cuda.staged_bytes") and count:
                print(f"{name}: {count}")


if __name__ == "__main__":
    main()
