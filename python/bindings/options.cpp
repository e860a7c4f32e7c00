#include "tightkv/options.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace tightkv::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_options(nb::module_& module) {
  nb::class_<Rope>(module, "Rope")
      .def("__init__", [](Rope* self, std::vector<double> inv_freq, bool interleaved) {
        new (self) Rope{std::move(inv_freq), interleaved};
      });

  nb::class_<Policy>(module, "Policy")
      .def(
          "__init__",
          [](Policy* self, std::string name, std::map<std::string, double> parameters,
             std::optional<std::string_view> share) {
            new (self) Policy{std::move(name), std::move(parameters),
                              share ? std::optional(parse_share(*share)) : std::nullopt};
          },
          "name"_a, "parameters"_a, "share"_a.none());

  nb::class_<LayerOptions>(module, "LayerOptions")
      .def(
          "__init__",
          [](LayerOptions* self, int kv_heads, int head_dim, std::optional<int> value_dim,
             std::string_view format, std::optional<std::string_view> value_format,
             std::int64_t recent, std::optional<std::int64_t> sinks,
             std::optional<std::int64_t> window, std::optional<Rope> rope) {
            new (self) LayerOptions{kv_heads,
                                    head_dim,
                                    value_dim,
                                    parse_format(format),
                                    parse_format(value_format.value_or(format)),
                                    recent,
                                    sinks,
                                    window,
                                    std::move(rope)};
          },
          "kv_heads"_a, "head_dim"_a, "value_dim"_a.none(), "format"_a, "value_format"_a.none(),
          "recent"_a, "sinks"_a.none(), "window"_a.none(), "rope"_a.none());

  nb::class_<CacheOptions>(module, "CacheOptions")
      .def(
          "__init__",
          [](CacheOptions* self, std::vector<LayerOptions> layers, std::string_view dtype,
             std::optional<Policy> policy, std::optional<std::int64_t> budget, bool shift_sinks,
             std::optional<int> threads, std::optional<std::size_t> max_bytes,
             std::string identity) {
            new (self) CacheOptions{
                std::move(layers), parse_dtype(dtype), std::move(policy),  budget, shift_sinks,
                threads,           max_bytes,          std::move(identity)};
          },
          "layers"_a, "dtype"_a, "policy"_a.none(), "budget"_a.none(), "shift_sinks"_a,
          "threads"_a.none(), "max_bytes"_a.none(), "identity"_a);
}

}  // namespace tightkv::python
