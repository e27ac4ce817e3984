"""Defaults per model and per preset. What a row leaves out comes from `Settings`."""

from typing import Any

# Chosen on MOSI's validation split; docs/accuracy.md has the figures.
_SHARED = {"batch_size": 16, "encoder_lr": 4e-5, "freeze_embeddings": True}
MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "amte": _SHARED
    | {"epochs": 5, "fusion_lr": 3e-4, "layer_decay": 0.9}
    | {"ema_decay": 0.98, "context_gradients": False},
    "htrn": _SHARED | {"epochs": 4, "fusion_lr": 5e-4},
}


def _table_3(epochs: int, batch_size: int, lr: float, cross_depth: int) -> dict[str, Any]:
    row = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "freeze_embeddings": False}
    return row | {"network": {"cross_depth": cross_depth}}


# A preset's row goes on top of its model's. HTRN's are its paper's Table 3; AMTE's gives none.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "amte": {
        "mosi": {},
        "mosei": {"epochs": 5, "batch_size": 64},
        "sims": {},
        "mosi+mosei": {"epochs": 5, "batch_size": 64},
    },
    "htrn": {
        "mosi": _table_3(50, 64, 6e-5, 2),
        "mosei": _table_3(100, 128, 6e-5, 3),
        "sims": _table_3(100, 64, 2e-5, 4),
        "mosi+mosei": _table_3(50, 128, 2e-5, 2),
    },
}

PRESET_SCALE_AND_LANGUAGE = {
    "mosi": ("mosi", "English"),
    "mosei": ("mosi", "English"),
    "sims": ("sims", "Chinese"),
    "mosi+mosei": ("mosi", "English"),
}

TEXT_ENCODERS = {
    "amte": {"English": "FacebookAI/roberta-base", "Chinese": "google-bert/bert-base-chinese"},
    "htrn": {
        "English": "google-bert/bert-base-uncased",
        "Chinese": "google-bert/bert-base-chinese",
    },
}
