#include "options.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <concepts>

#include "cache/option_table.h"
#include "common/errors.h"
#include "common/limits.h"

namespace tightkv::python {
namespace {

namespace nb = nanobind;
using detail::message;
using detail::refuse;

/// Calls the function of that name in `tightkv._convert`, which words the errors for all arguments.
template <class... Rest>
nb::object convert(const char* function, const char* name, nb::handle value, Rest... rest) {
  return nb::module_::import_("tightkv._convert").attr(function)(name, value, rest...);
}

bool is_a(const char* type, nb::handle value) {
  return nb::isinstance(value, nb::module_::import_("tightkv._options").attr(type));
}

std::string text_of(const char* name, nb::handle value) {
  return nb::cast<std::string>(convert("text", name, value));
}

template <std::signed_integral Integer>
void read(const char* name, nb::handle value, Integer& to) {
  to = nb::cast<Integer>(convert("whole", name, value, 8 * sizeof to));
}

void read(const char* name, nb::handle value, std::size_t& to) {
  std::int64_t number = 0;
  read(name, value, number);
  if (number < 0) refuse(name, " is ", number, "; pass 0 or more, or None for no limit");
  to = static_cast<std::size_t>(number);
}

void read(const char* /*name*/, nb::handle value, bool& to) { to = bool(nb::bool_(value)); }
void read(const char* name, nb::handle value, double& to) {
  to = nb::cast<double>(convert("real", name, value));
}

void read(const char* name, nb::handle value, std::string& to) {
  if (!nb::isinstance<nb::bytes>(value) || name != std::string_view("page_folder")) {
    to = text_of(name, value);
  } else {  // A path need not be UTF-8.
    const nb::bytes path(value);
    to.assign(path.c_str(), path.size());
  }
}

void read(const char* name, nb::handle value, DType& to) { to = parse_dtype(text_of(name, value)); }
void read(const char* name, nb::handle value, Share& to) { to = parse_share(text_of(name, value)); }
void read(const char* name, nb::handle value, Format& to) {
  to = parse_format(text_of(name, value));
}

void read(const char* name, nb::handle value, Rope& to) {
  if (!is_a("Rope", value)) {
    const auto type = nb::cast<std::string>(value.type().attr("__name__"));
    throw nb::type_error(message(name, " is a ", type, "; pass tightkv.Rope(inv_freq)").c_str());
  }
  to = {nb::cast<std::vector<double>>(value.attr("inv_freq")),
        nb::cast<bool>(value.attr("interleaved"))};
}

void read(const char* name, nb::handle value, Policy& to) {
  read(name, value.attr("name"), to.name);
  to.parameters = nb::cast<std::map<std::string, double>>(value.attr("parameters"));
  const nb::object share = value.attr("share");
  if (!share.is_none()) read("share", share, to.share.emplace());
  const nb::object summaries = value.attr("summaries");
  if (!summaries.is_none()) read("summaries", summaries, to.summaries);
}

template <class T>
void read(const char* name, nb::handle value, std::optional<T>& to) {
  if (!value.is_none()) read(name, value, to.emplace());
}

}  // namespace

CacheOptions cache_options_of(const nb::dict& arguments) {
  int layers = 0;
  read("layers", arguments["layers"], layers);
  detail::check_range("layers", layers, 1, detail::kMaxLayers);
  CacheOptions options{.layers = std::vector<LayerOptions>(layers)};
  detail::for_each_option(detail::kLayerOptions, [&](const auto& option) {
    const nb::object values = convert("per_layer", option.name, arguments[option.name], layers);
    for (int i = 0; i < layers; ++i) read(option.name, values[i], options.layers[i].*option.member);
  });
  const auto read_option = [&](const auto& option) {
    read(option.name, arguments[option.name], options.*option.member);
  };
  detail::for_each_option(detail::kCacheOptions, read_option);
  detail::for_each_option(detail::kUnsavedOptions, read_option);
  return options;
}

}  // namespace tightkv::python
