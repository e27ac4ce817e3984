"""Each test of graphs runs on a GPU if there is one, and on a simulation of one anywhere."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmsa.errors import InputError
from fastmsa.training import captured
from fastmsa.training.captured import CapturedStep, bucket


class Recording(TorchDispatchMode):
    """Keeps what a CUDA graph keeps: operations, their numbers and their tensors' addresses."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation is not torch.ops.aten._local_scalar_dense.default, "host synchronisation"
        for argument, value in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operation(*args, **kwargs)
        if operation.namespace == "aten" and not operation.is_view:
            # Aliases, since a second reference would change whether autograd keeps a gradient.
            kept = [leaf.data for leaf in tree_leaves(result) if leaf is not None]
            self.operations.append((operation, args, kwargs, kept))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, kept in self.operations:
            results = [leaf for leaf in tree_leaves(operation(*args, **kwargs)) if leaf is not None]
            for old, new in zip(kept, results, strict=True):
                old.copy_(new)


class SimulatedGraphs:
    def warm_up(self, function):
        return function()

    def capture(self, function):
        with torch.random.fork_rng(devices=[]), Recording() as recording:
            outputs = function()
        for tensor, value in reversed(recording.overwritten):  # a capture runs nothing
            tensor.data.copy_(value)
        return recording.replay, outputs


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "simulated":
        monkeypatch.setattr(captured, "_graphs_for", lambda _: SimulatedGraphs())
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


class Training:
    """A masked regression with clipping, weight decay and a schedule."""

    def __init__(self, device, accumulate=False):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05, fused=True)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.device, self.accumulate = device, accumulate
        if accumulate:
            for parameter in self.model.parameters():
                parameter.grad = torch.zeros_like(parameter)

    def step(self, frames, mask, update=True):
        frames, mask = frames.to(self.device), mask.to(self.device)
        loss = ((self.model(frames)[..., 0] * mask).sum(1) - 1).square().mean()
        loss.backward()
        if update:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=not self.accumulate)
        return {"loss": loss.detach()}

    def captured(self, **options):
        return CapturedStep(self.step, self.optimizer, padded=("frames", "mask"), **options)

    def run(self, step, lengths, every=1):
        losses = []
        for index, length in enumerate(lengths, 1):
            frames = torch.randn(4, length, 3, generator=torch.Generator().manual_seed(index))
            update = index % every == 0
            losses.append(step(frames=frames, mask=frames[..., 0] > -1, update=update)["loss"])
            if update:
                self.scheduler.step()
        return torch.stack(losses)


def assert_same_training(ours, step, plain, lengths, every=1):
    close = {"atol": 1e-5, "rtol": 1e-4}
    expected = plain.run(plain.step, lengths, every)
    torch.testing.assert_close(ours.run(step, lengths, every), expected, **close)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), **close)
    state, expected_state = ours.optimizer.state_dict(), plain.optimizer.state_dict()
    torch.testing.assert_close(state["state"], expected_state["state"], **close)
    assert state["param_groups"] == expected_state["param_groups"]


LENGTHS = [16, 3, 30, 9, 17, 40, 5, 25, 64, 12, 33, 2]  # three buckets, in no order


@given(st.integers(0, 10**7))
def test_a_bucket_holds_its_count_with_little_to_spare(count):
    size = bucket(count)
    assert count <= size <= max(count * 1.25, count + 16)
    assert size % 16 == 0 and bucket(size) == size <= bucket(count + 1)


def test_buckets_are_few():
    assert {bucket(count) for count in range(800, 1281)} == {896, 1024, 1280}
    assert {bucket(count, steps=1) for count in range(129)} == {16, 32, 64, 128}


def test_a_cpu_reuses_static_buffers_and_clears_their_padding():
    step = CapturedStep(lambda x, scale: (x, x.data_ptr()), padded=["x"])
    first, address = step(x=torch.ones(2, 9), scale=1)
    second, same_address = step(x=torch.full((2, 4), 2.0), scale=1)
    assert same_address == address != step(x=torch.ones(2, 9), scale=2)[1]
    assert first.tolist() == [[1] * 9 + [0] * 7] * 2
    assert second.tolist() == [[2] * 4 + [0] * 12] * 2
    assert (step.buckets, step.graphs) == (2, 0)


def test_a_cpu_trains_as_a_plain_loop_does():
    ours = Training("cpu")
    assert_same_training(ours, ours.captured(), Training("cpu"), LENGTHS)


@pytest.mark.parametrize(("limit", "graphs"), [(64, 3), (1, 1)])
def test_replay_applies_each_update_once_at_its_learning_rate(device, limit, graphs):
    ours = Training(device)
    step = ours.captured(max_buckets=limit)
    assert_same_training(ours, step, Training(device), LENGTHS)
    assert step.graphs == graphs


def test_replay_skips_python_and_redraws_dropout(device):
    calls = []
    step = CapturedStep(lambda x: calls.append(1) or nn.functional.dropout(x), device=device)
    results = {tuple(step(x=torch.ones(64)).tolist()) for _ in range(5)}
    assert (len(results), len(calls)) == (5, 2)


def test_accumulation(device):
    ours = Training(device, accumulate=True)
    step = ours.captured()
    assert_same_training(ours, step, Training(device, accumulate=True), LENGTHS * 2, every=2)
    assert step.graphs >= 4


def test_optimizer_changes_reach_the_graphs(device):
    ours, plain = Training(device), Training(device)
    step = ours.captured()
    assert_same_training(ours, step, plain, [5] * 3)
    for training in (ours, plain):
        training.optimizer.param_groups[0]["weight_decay"] = 0.9
    assert_same_training(ours, step, plain, [5] * 3)
    ours.optimizer.load_state_dict(copy.deepcopy(plain.optimizer.state_dict()))
    assert_same_training(ours, step, plain, [5] * 3)
    assert step.graphs == 1


def test_what_a_graph_would_get_wrong_is_refused(device):
    training = Training(device)
    with pytest.raises(InputError, match="set_to_none=False"):
        training.run(training.captured(), LENGTHS, every=2)

    def schedules_itself():
        training.optimizer.step()
        training.scheduler.step()

    with pytest.raises(InputError, match="scheduler outside"):
        CapturedStep(schedules_itself, training.optimizer)()
    with pytest.raises(InputError, match="fused=True"):
        CapturedStep(lambda: None, torch.optim.AdamW(training.model.parameters()))()
    with pytest.raises(InputError, match="batch must be a tensor"):
        CapturedStep(lambda batch: None)(batch=(torch.ones(1),))
    with pytest.raises(InputError, match="label cannot be padded"):
        CapturedStep(lambda label: None, padded=["label"])(label=torch.ones(1))
