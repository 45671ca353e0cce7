"""The CPU back end: bufferization, scheduling, memory planning and kernels."""
