"""AMTE and HTRN as their papers print them, in PyTorch's own layers and nothing of fastmsa's.

Every row is computed at every padded position, under masks. These are the speed baselines, and
with our networks' weights they are the proof that our shortcuts change nothing.
"""
