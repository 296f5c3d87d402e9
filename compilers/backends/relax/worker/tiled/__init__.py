"""Tiled kernels, written as low-level TIR.

Schedule primitives cannot express Winograd's method or a fused attention, and TVM's passes for
lowering a schedule take several times as long as LLVM does.
"""
