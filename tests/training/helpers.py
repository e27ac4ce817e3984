"""A tiny encoder, tiny data and tiny settings."""

import csv

import numpy as np
import torch
from safetensors.torch import load_file

from fastmsa.data import Dataset
from fastmsa.training.settings import resolve_settings
from fastmsa.training.trainer import Trainer

WORDS = ["good", "bad", "film", "very", "not", "the", "plot", "was"]
NETWORK = {"width": 16, "heads": 2, "head_dim": 8, "dropout": 0.0}
# Every setting that a test's expectation rests on, so that tuning the defaults breaks none.
TINY = {
    "network": NETWORK,
    "epochs": 2,
    "batch_size": 8,
    "accumulation": 1,
    "lr": 1e-3,
    "layer_decay": 1.0,
    "ema_decay": 0.0,
    "patience": 0,
    "freeze_layers": 0,
    "freeze_embeddings": False,
    "context_gradients": True,
    "select_by": "MAE",
    "device": "cpu",
    "precision": "fp32",
}


def save_encoder(folder, dropout=0.0):
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


def columns(count, seed=0, *, raw_text=True, audio=5, vision=3, reach=3):
    random = np.random.default_rng(seed)

    def frames(width):
        return [random.normal(2, 3, (random.integers(1, 14), width)) for _ in range(count)]

    result = {
        "ids": [f"-video{seed}_{row // 3}$_${row % 3}" for row in range(count)],
        "labels": random.uniform(-reach, reach, count),
    }
    if raw_text:
        result["texts"] = [" ".join(random.choice(WORDS, row % 6 + 1)) for row in range(count)]
    else:
        result["text"] = frames(6)
    widths = {"audio": audio, "vision": vision}
    return result | {name: frames(width) for name, width in widths.items() if width}


def splits(train=21, **kinds):
    sizes = {"train": train, "valid": 7, "test": 9}
    return {name: columns(sizes[name], seed, **kinds) for seed, name in enumerate(sizes)}


def dataset(train=21, **kinds):
    return Dataset.from_arrays(**splits(train, **kinds))


def trainer(model, data, **options):
    return Trainer(model, data, resolve_settings(model, **TINY | options))


def epoch_gradients(subject):
    """The gradients that the optimizer sees in each step of an epoch, and the epoch's loss."""
    seen = []

    def record(*_):
        weights = subject.model.trainable().items()
        seen.append({name: one.grad.clone() for name, one in weights if one.grad is not None})

    subject.step.optimizer.register_step_pre_hook(record)
    return seen, subject.train_epoch(1)


def saved_weights(run):
    return load_file(run / "checkpoint" / "model.safetensors")


def assert_same_run(first, second):
    for name in ("metrics.json", "predictions.csv"):
        assert (first / name).read_text() == (second / name).read_text()
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=0)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
