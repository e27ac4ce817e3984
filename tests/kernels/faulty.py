import triton
import triton.language as tl


@triton.jit
def faulty_kernel(x, FAULT: tl.constexpr):
    if FAULT == 0:
        tl.load(x + 4)
    elif FAULT == 1:
        tl.store(x, 1.0)
    else:
        tl.store(x + tl.program_id(0), 1.0)
        tl.load(x + tl.program_id(0))
