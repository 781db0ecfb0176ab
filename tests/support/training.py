"""What the recipes of docs/training.md take for granted, and checks of what they train."""

import copy
import os

import torch
import torch.distributed as dist

loss = torch.nn.functional.mse_loss
ROWS = 8


def _seed_by_rank():
    """Ranks start with different weights, so only a real job ends with rank 0's."""
    torch.manual_seed(int(os.environ["RANK"]))


def _rows():
    generator = torch.Generator().manual_seed(7)
    return torch.randn(ROWS, 3, generator=generator), torch.randn(ROWS, 1, generator=generator)


def _loader(batch):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*_rows()), batch)


def _sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def regression():
    """A model, its optimizer, and a loader that gives each of two ranks two batches."""
    _seed_by_rank()
    model = torch.nn.Linear(3, 1)
    return model, _sgd(model), _loader(2)


def regression_alone():
    """What one process learns from the two ranks' batches together."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = _sgd(model)
    for inputs, targets in _loader(4):
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def lightning_regression():
    """A module, and this rank's loader, which Lightning would otherwise shuffle."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = regression()[0]

        def training_step(self, batch):
            return loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return _sgd(self)

    rows = torch.utils.data.TensorDataset(*_rows())
    sampler = torch.utils.data.DistributedSampler(rows, 2, int(os.environ["RANK"]), shuffle=False)
    return Module(), torch.utils.data.DataLoader(rows, 2, sampler=sampler)


def language_model():
    """A tiny GPT-2, and as many texts as two ranks take in one step of the Trainer."""
    _seed_by_rank()
    # The first token is never predicted, but the Trainer would count it as it averages the loss.
    labels = _texts().index_fill(1, torch.tensor(0), -100)
    pairs = zip(_texts(), labels, strict=True)
    return _gpt(), [{"input_ids": text, "labels": wanted} for text, wanted in pairs]


def _gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0))


def _texts():
    return torch.randint(11, (16, 6), generator=torch.Generator().manual_seed(7))


def language_model_alone(arguments):
    """What one process learns from all texts, with the optimizer that the Trainer defaults to."""
    torch.manual_seed(0)
    model, texts, steps = _gpt(), _texts(), int(arguments.num_train_epochs)
    first = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, weight_decay=0)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = arguments.learning_rate * (1 - step / steps)
        optimizer.zero_grad()
        model(texts, labels=texts).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
        optimizer.step()
    assert (_weights(model) - _weights(first)).abs().median() > 2e-5
    return model


def _weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def check(model, reference):
    """Both ranks have the same weights, and those are the reference's."""
    assert (dist.get_backend(), dist.get_world_size()) == ("ucomm", 2)
    both = [None, None]
    dist.all_gather_object(both, _weights(model))
    assert torch.equal(*both)
    torch.testing.assert_close(both[0], _weights(reference), rtol=0, atol=1e-6)
