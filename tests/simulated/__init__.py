"""Test doubles that run on the CPU: a CUDA driver under the real bindings, and TensorRT's 10.3 interface.

They check edgerun's own logic and its use of the bindings. They prove nothing about a real GPU.
"""
