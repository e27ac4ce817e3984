import numpy as np
import pytest
import torch

from fastmsa.errors import InputError
from fastmsa.training import step
from fastmsa.training.hardware import Hardware
from fastmsa.training.optimization import schedule
from tests.training.helpers import dataset, epoch_gradients, trainer


def test_the_rate_rises_and_then_follows_a_cosine():
    rates = [schedule(index, 6, 1 / 3) for index in range(6)]
    assert rates == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_rates_and_decay_by_layer(encoder):
    options = {"encoder_lr": 8.0, "fusion_lr": 100.0, "layer_decay": 0.5, "weight_decay": 0.3}
    subject = trainer("htrn", dataset(), text_encoder=encoder, **options)
    groups = {
        one: group for group in subject.step.optimizer.param_groups for one in group["params"]
    }
    rates = {"network.": 100, "embeddings.": 2, "encoder.layer.0.": 4, "encoder.layer.1.": 8}
    for name, parameter in subject.model.named_parameters():
        (rate,) = [rate for part, rate in rates.items() if part in name]
        assert groups[parameter]["lr"] == rate
        is_exempt = "bias" in name or "norm" in name.lower() or name == "network.cross.token"
        assert groups[parameter]["weight_decay"] == (0 if is_exempt else 0.3), name


def test_the_lowest_layers_can_be_frozen(encoder):
    subject = trainer("htrn", dataset(), text_encoder=encoder, freeze_layers=1)
    for name, parameter in subject.model.encoder.named_parameters():
        assert parameter.requires_grad == ("layer.1." in name)
    with pytest.raises(InputError, match="the encoder has 2"):
        trainer("htrn", dataset(), text_encoder=encoder, freeze_layers=3)


def test_the_encoder_trains_with_dropout_from_the_first_step(encoder):
    subject, modes = trainer("htrn", dataset(), text_encoder=encoder), []
    subject.model.encoder.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    subject.train_epoch(1)
    assert modes == [True] * 3


def test_accumulation_equals_one_larger_batch(encoder):
    common = {"text_encoder": encoder, "lr": 0}
    whole = epoch_gradients(trainer("amte", dataset(), batch_size=12, **common))
    parts = epoch_gradients(trainer("amte", dataset(), batch_size=4, accumulation=3, **common))
    assert len(whole[0]) == 2
    torch.testing.assert_close(parts[0], whole[0])
    assert parts[1] == pytest.approx(whole[1])


@pytest.mark.parametrize("loss_scale", [None, 64.0])
@pytest.mark.parametrize("limit", [0.01, 1e6])
def test_the_optimizer_gets_clipped_gradients(limit, loss_scale):
    subject = trainer("htrn", dataset(raw_text=False), clip_norm=limit)
    if loss_scale:
        subject.step.scaler = torch.GradScaler(subject.step.hardware.device.type, loss_scale)
    (examples,) = subject.splits["train"].values()
    _, norm = subject.step(examples.batch(np.arange(4))).tolist()
    first = [state["exp_avg"] / (1 - 0.9) for state in subject.step.optimizer.state.values()]
    assert 0.01 < norm < 1e6
    assert torch.nn.utils.get_total_norm(first).item() == pytest.approx(min(norm, limit), rel=1e-3)


def test_context_gradients_change_only_the_encoders_gradient(encoder):
    common = {"text_encoder": encoder, "lr": 0, "clip_norm": 0}
    (on, *_), _ = epoch_gradients(trainer("amte", dataset(), **common))
    (off, *_), _ = epoch_gradients(trainer("amte", dataset(), context_gradients=False, **common))
    differing = {name.split(".")[0] for name in on if (on[name] - off[name]).abs().max() > 1e-4}
    assert differing == {"encoder"}


def test_the_average_weighs_each_step_by_its_age():
    subject = trainer("htrn", dataset(raw_text=False), ema_decay=0.5)
    weight, steps = next(iter(subject.model.trainable().values())), []
    subject.step.optimizer.register_step_post_hook(lambda *_: steps.append(weight.detach().clone()))
    subject.train_epoch(1)
    with subject.step.average.applied():
        torch.testing.assert_close(weight.detach(), (steps[0] + 2 * steps[1] + 4 * steps[2]) / 7)
    assert torch.equal(weight, steps[2])


@pytest.mark.parametrize("accumulation", [1, 2])
def test_static_buffers_give_the_same_gradients(encoder, monkeypatch, accumulation):
    options = {"text_encoder": encoder, "lr": 0, "accumulation": accumulation}
    eager, _ = epoch_gradients(trainer("amte", dataset(), **options))
    monkeypatch.setattr(step, "can_capture", lambda *_: True)
    subject = trainer("amte", dataset(), **options)
    torch.testing.assert_close(epoch_gradients(subject)[0], eager)
    assert subject.step.compute.buckets > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["amte", "htrn"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graphs_train_as_eager_steps_do(encoder, model, precision):
    options = {"text_encoder": encoder, "device": "cuda", "precision": precision, "epochs": 3}
    eager, replayed = (trainer(model, dataset(), cuda_graphs=on, **options) for on in (False, True))
    losses = [[one.train_epoch(epoch) for epoch in (1, 2, 3)] for one in (eager, replayed)]
    assert replayed.step.compute.graphs > 0
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_close_to_fp32(encoder, precision):
    losses = [
        trainer("htrn", dataset(), text_encoder=encoder, lr=0, precision=one).train_epoch(1)
        for one in ("fp32", precision)
    ]
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=2e-2)


@pytest.mark.parametrize(("flags", "chosen"), [({"avx2": True}, "fp32"), ({"amx_bf16": 1}, "bf16")])
def test_auto_precision_takes_bf16_only_where_it_is_native(monkeypatch, flags, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert Hardware.choose("cpu").precision == chosen


def test_batches_are_random_and_cover_each_clip_once():
    subject = trainer("htrn", dataset(raw_text=False))
    first, second = (np.concatenate([rows for _, rows in subject.updates(n)]) for n in (1, 2))
    assert sorted(first) == sorted(second) == list(range(21))
    assert first.tolist() != second.tolist()


def test_a_non_finite_loss_names_its_batch():
    data = dataset(raw_text=False)
    subject = trainer("htrn", data)
    rows = subject.updates(1)[1][1]
    data.splits["train"].labels[rows[0]] = 1e30
    with pytest.raises(InputError, match="loss is not finite") as caught:
        subject.train_epoch(1)
    assert str(caught.value).endswith(", ".join(data.splits["train"].ids[row] for row in rows))
