# vLLM's operations on its own pools. They use those of ../ops.
tightkv_engine(vllm)
