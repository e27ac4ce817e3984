import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def output(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return output


@pytest.mark.parametrize("name", ["exchange.py", "training_loop.py"])
def test_the_model_learns(run, name):
    guessing, error = [float(line.split()[-1]) for line in run(name).splitlines()[-2:]]
    assert error < guessing / 2


def test_patching(run):
    output = run("patching.py")
    assert output.startswith("Replaced 8, ")
    assert "; equal on the example" in output
    assert "the same scores" in output
