import sys
import time

import pytest

from benchmarks import turns

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Leaves its process id in the folder, and in its turn looks at the other one's state.
WATCHER = """
import os, sys, time
from pathlib import Path
from benchmarks import turns

folder, me, other = Path(sys.argv[1]), *sys.argv[2:]
(folder / "new").with_suffix("." + me).write_text(str(os.getpid()))
(folder / "new").with_suffix("." + me).rename(folder / me)
while not (folder / other).exists():
    time.sleep(0.01)
with turns.alone():
    while "State:\\tT" not in Path(f"/proc/{(folder / other).read_text()}/status").read_text():
        time.sleep(0.01)
    (folder / f"{me}.done").touch()
while not (folder / f"{other}.done").exists():
    time.sleep(0.01)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


def test_each_turn_pauses_the_others_and_a_death_in_one_frees_them(tmp_path):
    dies = "import os\nfrom benchmarks import turns\nwith turns.alone(): os._exit(1)"
    commands = {me: python(WATCHER, tmp_path, me, other) for me, other in ("ab", "ba")}
    outcomes = turns.run(commands | {"c": python(dies)}, tmp_path, time.monotonic() + 60)
    assert dict(outcomes) == {"a": "passed", "b": "passed", "c": "FAILED"}


def test_a_turn_that_never_ends_is_stopped_at_the_deadline(tmp_path):
    hangs = "import time\nfrom benchmarks import turns\nwith turns.alone(): time.sleep(600)"
    outcomes = turns.run({"a": python(hangs)}, tmp_path, time.monotonic() + 1)
    assert dict(outcomes) == {"a": "OUT OF TIME"}
