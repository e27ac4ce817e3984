import os

from hypothesis import settings

# The tests are small and run side by side, where more threads only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

# Triton reads this when it is imported. With a GPU, the same tests run the kernels natively.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
