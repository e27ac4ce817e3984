"""A network behind a base-size BERT: the trainer's step, its epoch, and one clip's latency.

Ours builds each batch as it goes. The baselines get theirs padded beforehand, on the device.
"""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks import shapes
from benchmarks.bench import cases
from benchmarks.measure import Contender
from benchmarks.plain.networks import FullModel
from benchmarks.plain.weights import plain_equal
from fastmsa.data import Dataset
from fastmsa.training.captured import CapturedStep
from fastmsa.training.hardware import Hardware
from fastmsa.training.predictor import Predictor
from fastmsa.training.settings import resolve_settings
from fastmsa.training.trainer import Trainer

pytestmark = pytest.mark.full_model

NAMES = ["HTRN", "AMTE"]
DATA = ["mosi-unaligned", "mosei-unaligned", "sims"]
MOSI_TRAINING_CLIPS = 1284
# Whatever the defaults are, both sides must do the same work.
EQUAL_WORK = {
    "freeze_encoder": False,
    "freeze_embeddings": False,
    "freeze_layers": 0,
    "context_gradients": True,
    "ema_decay": 0.0,
    "layer_decay": 1.0,
    "accumulation": 1,
    "clip_norm": 1.0,
    "network": {"dropout": 0.0},
}


class Case:
    """Our trainer on generated clips, and baselines with its first weights."""

    def __init__(self, bench, encoder_folder, name, data, batch, clips):
        self.bench, self.name, self.data = bench, name.lower(), data
        columns = shapes.clip_columns(data, clips)
        self.dataset = Dataset.from_arrays(train=columns, valid=columns)
        self.options = EQUAL_WORK | {
            "text_encoder": str(encoder_folder),
            "batch_size": batch,
            "epochs": 10**6,
            "device": str(bench.device),
        }
        self.trainer = self.make_trainer(bench.hardware.precision)
        self.first_rows = np.arange(batch)

    def make_trainer(self, precision):
        settings = resolve_settings(self.name, **self.options, precision=precision)
        return Trainer(self.name, self.dataset, settings)

    def padded(self, rows):
        """A batch as the data sets' files hold it."""
        batch = training_examples(self.trainer).batch(rows)
        lengths = {name: stream.padded for name, stream in shapes.streams(self.data).items()}
        inputs = {"labels": batch.labels}
        for key, value in batch.inputs.items():
            length = lengths.get(key.removesuffix("_mask"), lengths["text"])
            inputs[key] = F.pad(value, [0, 0] * (value.ndim - 2) + [0, length - value.shape[1]])
        return inputs

    def scores(self, model, hardware, inputs):
        """The check: scores in evaluation mode, before any update."""
        with torch.no_grad(), hardware.autocast():
            scores = model.eval()(**{key: inputs[key] for key in inputs if key != "labels"})
        model.train()
        return [scores]

    def baselines(self):
        """Each baseline's name, hardware, model, and the model as it is called."""
        names = ["plain", "sdpa", *["sdpa compiled"] * bool(self.bench.compiler)]
        names += [f"{name} graph" for name in names[1:] if self.bench.graphs]
        ours = self.trainer.model
        for name in names:
            network = plain_equal(ours.network, sdpa=name != "plain")
            model = FullModel(network, copy.deepcopy(ours.encoder.model))
            hardware = (
                Hardware(self.bench.device, "fp32") if name == "plain" else self.bench.hardware
            )
            yield name, hardware, model, self.bench.compile(model) if "compiled" in name else model

    def training_baselines(self, batches):
        batches = [self.padded(rows) for rows in batches]
        contenders = {}
        for name, hardware, model, forward in self.baselines():
            fused = None if name == "plain" else True
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused)
            scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
            step = partial(plain_step, forward, optimizer, scaler, hardware)
            if "graph" in name:
                step = CapturedStep(step, optimizer)
            contenders[name] = Contender(
                lambda step=step: [step(**batch) for batch in batches],
                hardware.precision,
                partial(self.scores, model, hardware, self.padded(self.first_rows)),
            )
        return contenders

    def ours(self, trainer, run):
        inputs = training_examples(trainer).batch(self.first_rows).inputs
        check = partial(self.scores, trainer.model, trainer.hardware, inputs)
        return Contender(run, trainer.hardware.precision, check)


def training_examples(trainer):
    return next(iter(trainer.splits["train"].values()))


def plain_step(model, optimizer, scaler, hardware, labels, **inputs):
    with hardware.autocast():
        loss = F.mse_loss(model(**inputs).float(), labels)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], EQUAL_WORK["clip_norm"])
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss.detach()


TARGETS = [("HTRN", "mosi-unaligned", 64)]


@pytest.mark.parametrize(
    ("name", "data", "batch"), cases(NAMES, DATA, [1, 64, 1024], cpu=TARGETS, gpu=TARGETS)
)
def test_step(bench, encoder_folder, name, data, batch):
    bench.needs_gpu_memory(batch > 64)
    batch = bench.batch(batch)
    case = Case(bench, encoder_folder, name, data, batch, clips=batch)

    def ours(trainer):
        examples = training_examples(trainer)
        return case.ours(trainer, lambda: [trainer.step(examples.batch(case.first_rows))[0]])

    contenders = case.training_baselines([case.first_rows]) | {"fastmsa": ours(case.trainer)}
    if bench.hardware.precision != "fp32" and not bench.graphs:
        contenders["fastmsa fp32"] = ours(case.make_trainer("fp32"))
    bench.compare("step", name, data, batch, "backward", contenders)


@pytest.mark.parametrize("name", NAMES)
def test_epoch(bench, encoder_folder, name):
    clips = 7 if bench.tiny else MOSI_TRAINING_CLIPS
    case = Case(bench, encoder_folder, name, "mosi-unaligned", bench.batch(64), clips)
    trainer = case.trainer
    contenders = case.training_baselines([rows for _, rows in trainer.updates(1)])
    contenders["fastmsa"] = case.ours(trainer, lambda: [torch.tensor(trainer.train_epoch(1))])
    bench.compare("epoch", name, case.data, clips, "backward", contenders)


@pytest.mark.parametrize(("name", "data"), cases(NAMES, DATA, cpu=[("HTRN", "mosi-unaligned")]))
def test_latency(bench, encoder_folder, name, data):
    """From a string and arrays on the host to a float, tokenizer included."""
    case = Case(bench, encoder_folder, name, data, batch=1, clips=1)
    clips, checkpoint = case.dataset.splits["train"], case.trainer.checkpoint
    text, frames = clips.texts[0], {"audio": clips.audio[0], "vision": clips.vision[0]}
    streams, statistics = shapes.streams(data), checkpoint.sources[0].statistics
    texts = {"text": text} | ({"context": text[::-1]} if name == "AMTE" else {})

    def predict(forward):
        inputs = {}
        for key, value in texts.items():
            tokens = checkpoint.model.encoder.tokenizer(
                [value], padding="max_length", max_length=50, truncation=True, return_tensors="pt"
            )
            inputs[key], inputs[f"{key}_mask"] = tokens.input_ids, tokens.attention_mask.bool()
        for key, value in frames.items():
            spare = (0, 0, 0, streams[key].padded - len(value))
            inputs[key] = F.pad(torch.from_numpy(statistics[key](value)), spare)[None]
            inputs[f"{key}_mask"] = torch.arange(streams[key].padded)[None] < len(value)
        return [forward(**{key: value.to(bench.device) for key, value in inputs.items()}).cpu()]

    def infer(model, hardware, **inputs):
        with torch.no_grad(), hardware.autocast():
            return model(**inputs)

    contenders = {}
    for label, hardware, model, called in case.baselines():
        model.eval()
        forward = partial(infer, called, hardware)
        forward = CapturedStep(forward) if "graph" in label else forward
        contenders[label] = Contender(partial(predict, forward), hardware.precision)
    predictor = Predictor(checkpoint, bench.hardware, source_index=0, batch_size=1)
    contenders["fastmsa"] = Contender(
        lambda: [torch.tensor([predictor.predict(**texts, **frames)])], bench.hardware.precision
    )
    bench.compare("latency", name, data, 1, "forward", contenders)
