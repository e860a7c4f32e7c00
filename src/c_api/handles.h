// What stands behind the C interface's opaque pointers.
#pragma once

#include "tightkv/c_api.h"
#include "tightkv/cache.h"
#include "tightkv/prefix_store.h"

struct tkv_cache {
  tightkv::Cache cache;
};

struct tkv_sequence {
  tightkv::Sequence sequence;
};

struct tkv_prefix_store {
  tightkv::PrefixStore store;
};
