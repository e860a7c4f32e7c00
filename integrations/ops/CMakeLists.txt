# Operations that several engines share, and what the others' have in common.
tightkv_engine(ops)
