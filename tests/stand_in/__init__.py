"""The ways in which a GPU differs from a CPU, as far as the recorder can notice.

tests/devices.py puts them together.

runtime.py          streams that lag or fail, pinned memory, and the rules of graph capture
kernel.py           the Triton kernel's stores to pinned memory, which arrive in a stream's order
weights_kernel.py   the launches of the kernel that keeps the weights before a NaN
backward_thread.py  backward on a thread of its own
cuda_graph.py       `torch.cuda.CUDAGraph`, whose replays compute without running any Python
nccl.py             gloo with NCCL's name, null Works and results
nccl_reductions.py  gloo with NCCL's coalescing, `premul_sum` and averaging
whole_job.py        all of that, for a program that is not written for a stand-in
"""
