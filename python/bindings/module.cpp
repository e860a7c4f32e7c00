#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "cache/host_options.h"
#include "eviction/defaults.h"
#include "formats/format.h"
#include "formats/page.h"
#include "lanes/working_set.h"
#include "tightkv/c_api.h"
#include "tightkv/errors.h"
#include "tightkv/isa.h"

NB_MODULE(_core, module) {
  // Objects that a program keeps in globals outlive the module, and are no leak.
  nanobind::set_leak_warnings(false);
  const nanobind::exception<tightkv::CacheFull> full(module, "CacheFull", PyExc_MemoryError);
  full.attr("__module__") = "tightkv";
  full.attr("__doc__") = "The call would take `stats().bytes` above `max_bytes`.";

  module.def("isa", &tightkv::isa,
             "The instruction set that new caches use. The variable TIGHTKV_ISA forces one.");
  module.def("supported_isas", &tightkv::supported_isas,
             "The instruction sets that this CPU can run, fastest first.");
  module.attr("VERSION") = tkv_version();
  nanobind::list formats;
  for (const auto& format : tightkv::detail::kFormats) formats.append(format.name);
  module.attr("FORMATS") = nanobind::tuple(formats);
  const tightkv::LayerOptions defaults;
  module.attr("DEFAULT_FORMAT") = tightkv::detail::info_of(defaults.format).name;
  module.attr("DEFAULT_RECENT") = defaults.recent;
  module.attr("DEFAULT_POLICY") = tightkv::detail::kDefaultPolicy;
  module.attr("POLICY_OF_KEYS") = tightkv::detail::kPolicyOfKeys;
  module.attr("DEFAULT_SUMMARIES") = tightkv::detail::kDefaultSummaries;
  module.attr("PAGE_TOKENS") = tightkv::detail::kPageTokens;
  module.attr("WHOLE_TOKENS") = tightkv::detail::kWholeTokens;
  nanobind::dict variables;
  for (const std::string_view name : tightkv::detail::kHostOptions)
    variables[nanobind::cast(name)] = tightkv::detail::variable_of(name).c_str();
  module.attr("HOST_VARIABLES") = variables;
  module.def(
      "check_option",
      [](std::string_view name, const nanobind::bytes& text, std::string_view shown) {
        tightkv::detail::HostOptions options;
        tightkv::detail::set_host_option(options, name, {text.c_str(), text.size()}, shown);
        const std::string folder = options.store.string();
        return folder.empty() ? text : nanobind::bytes(folder.data(), folder.size());
      },
      "The text as any process would take it. Raises ValueError, which calls the option `shown`.");
  tightkv::python::bind_cache(module);
  tightkv::python::bind_ops(module);
  tightkv::python::bind_storage(module);
}
