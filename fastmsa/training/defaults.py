"""Defaults per model and per preset. What a row leaves out comes from `Settings`."""

from typing import Any

MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "amte": {"epochs": 10, "batch_size": 32, "encoder_lr": 2e-5, "fusion_lr": 1e-4},
    "htrn": {"epochs": 10, "batch_size": 32, "encoder_lr": 3e-5, "fusion_lr": 1e-4},
}

# A preset's row goes on top of its model's. HTRN's are its paper's Table 3; AMTE's gives none.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "amte": {
        "mosi": {},
        "mosei": {"epochs": 5, "batch_size": 64},
        "sims": {},
        "mosi+mosei": {"epochs": 5, "batch_size": 64},
    },
    "htrn": {
        "mosi": {"epochs": 50, "batch_size": 64, "lr": 6e-5, "network": {"cross_depth": 2}},
        "mosei": {"epochs": 100, "batch_size": 128, "lr": 6e-5, "network": {"cross_depth": 3}},
        "sims": {"epochs": 100, "batch_size": 64, "lr": 2e-5, "network": {"cross_depth": 4}},
        "mosi+mosei": {"epochs": 50, "batch_size": 128, "lr": 2e-5, "network": {"cross_depth": 2}},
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
