"""Rows are dropped only where the caller's code cannot read them."""

import ast
import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.integrations.helpers import FirstRows, assert_same, frames, patched_copy, stack, work


class Sliced(FirstRows):
    def forward(self, x, start, stop, step):
        return self.encoder(x)[:, start:stop:step]


bounds = st.none() | st.integers(-14, 14)


@given(bounds, bounds, st.integers(1, 3), st.integers(1, 2))
def test_any_slice(start, stop, step, depth):
    plain = Sliced(stack(depth=depth))
    assert_same(patched_copy(plain)[0], plain, frames(12), start, stop, step)


class LastRow(FirstRows):
    def forward(self, x):
        return self.encoder(x)[:, -1]


class ReadTwice(FirstRows):
    def forward(self, x):
        y = self.encoder(x)
        return y[:, 0] + y.mean(1)


class AllRowsWhenLong(FirstRows):
    def forward(self, x):
        if x.shape[1] > 20:
            return self.encoder(x).mean(1)
        return self.encoder(x)[:, 0]


class Named(FirstRows):
    def forward(self, x):
        return (y := self.encoder(x))[:, 0] + y[:, -1]


class Kept(FirstRows):
    def forward(self, x):
        self.kept = y = self.encoder(x)
        return y


class Frozen(FirstRows):
    def forward(self, x):
        with torch.no_grad():
            return self.encoder(x)


class FrozenByDecorator(FirstRows):
    @torch.no_grad()
    def forward(self, x):
        return self.encoder(x)


class Centred(FirstRows):
    def forward(self, x):
        y = self.encoder(x)
        return y - y.mean(1, keepdim=True)


class Passed(FirstRows):
    def forward(self, x):
        x = self.encoder(x)
        return x


class Reversed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).flip(1)


@pytest.mark.parametrize("cls", [LastRow, ReadTwice, AllRowsWhenLong, Named])
def test_other_rows_stay_readable_whatever_the_example(cls):
    plain = cls(stack())
    fast, summary = patched_copy(plain, example_inputs=frames(10))
    assert summary.verified
    assert_same(fast, plain, frames(10))
    assert_same(fast, plain, frames(40))


@pytest.mark.parametrize("wrap", [Kept, Centred, Reversed, Frozen, FrozenByDecorator])
def test_a_wrapper_that_may_read_other_rows_gets_them(wrap):
    plain = nn.Sequential(FirstRows(wrap(stack())), nn.Linear(8, 1).double())
    fast, summary = patched_copy(plain)
    assert summary.replaced and not summary.rows
    assert_same(fast, plain, frames())


def test_rows_are_dropped_through_wrappers_for_the_slicing_caller_only():
    plain, x = FirstRows(nn.Sequential(nn.Tanh(), Passed(Passed(stack())))), frames()
    fast, _ = patched_copy(plain)
    assert work(fast, x) < work(plain, x) / 4
    assert_same(fast, plain, x)
    assert_same(fast.encoder, plain.encoder, x)
    assert_same(fast.encoder[1], plain.encoder[1], x)


@pytest.mark.parametrize("path", ["encoder", "encoder.0", "encoder.0.encoder"])
def test_a_later_hook_sees_every_row(path):
    fast, _ = patched_copy(FirstRows(nn.Sequential(Passed(stack()))))
    shapes = []
    fast.get_submodule(path).register_forward_hook(lambda module, x, y: shapes.append(y.shape))
    fast(frames())
    assert shapes == [(2, 40, 8)]


def test_closures_defaults_super_and_private_names_keep_their_meaning():
    gain = 3

    class Elaborate(FirstRows):
        __rows = 2

        def forward(self, x, shift=1, *, power=2):
            rows = [self.encoder(x=x * k)[:, : self.__rows] for k in (1, gain)]
            return (sum(rows) + super().forward(x) + shift) ** power

    plain = Elaborate(stack())
    fast, summary = patched_copy(plain)
    assert summary.rows
    gain = 5
    assert_same(fast, plain, frames())


SOURCE = """
import torch
from tests.integrations.helpers import FirstRows

class Model(FirstRows):
    def forward(self, x):
        return torch.tanh(self.encoder(x)[:, :2])
"""


@pytest.mark.parametrize("edited", [SOURCE.replace(":2", ":3"), "", "not Python at all"])
def test_source_that_is_not_what_runs_is_ignored(tmp_path, edited):
    file = tmp_path / "model.py"
    file.write_text(SOURCE)
    plain = runpy.run_path(str(file))["Model"](stack())
    file.write_text(edited)
    fast, summary = patched_copy(plain)
    assert summary.replaced and not summary.rows
    assert_same(fast, plain, frames())


def test_a_notebook_cell(tmp_path):
    file, names = tmp_path / "cell.py", {}
    file.write_text(SOURCE)
    for statement in ast.parse(SOURCE).body:
        exec(compile(ast.Module([statement], []), str(file), "exec"), names)
    plain = names["Model"](stack())
    fast, summary = patched_copy(plain)
    assert summary.rows
    assert_same(fast, plain, frames())


def test_a_forward_replaced_after_patching_takes_effect(monkeypatch):
    plain = FirstRows(stack())
    fast, _ = patched_copy(plain)
    monkeypatch.setattr(FirstRows, "forward", ReadTwice.forward)
    assert_same(fast, plain, frames())
