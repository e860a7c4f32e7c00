// A store must see every buffer that is made, and every piece of a graph, on whichever device. None
// of this is touched without one.
#pragma once

#include "host/host.h"

namespace tightkv::llama {

/// Later calls add the devices that are new.
void hook_devices(const ggml::Host& host);

bool devices_are_hooked() noexcept;

/// A node's source as llama.cpp made it. ggml puts a copy in its place if it is on another device.
/// Throws Unservable.
ggml::Tensor* original_source(const ggml::Tensor& node, std::size_t index);

}  // namespace tightkv::llama
