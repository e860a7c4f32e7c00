// The whole C++ interface.
#pragma once

#include "tightkv/cache.h"
#include "tightkv/cactus.h"
#include "tightkv/digest.h"
#include "tightkv/errors.h"
#include "tightkv/isa.h"
#include "tightkv/ops.h"
#include "tightkv/options.h"
#include "tightkv/prefix_store.h"
#include "tightkv/tensor.h"
