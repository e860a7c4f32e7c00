# Cactus's KVCache over the core. It uses the int8 groups of ../ops.
tightkv_engine(cactus)
