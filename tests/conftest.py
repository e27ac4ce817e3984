import os

import torch
from hypothesis import settings

# Triton reads this when it is imported. With a GPU, the same tests run the kernels natively.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
