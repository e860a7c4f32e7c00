#include "c_api/options.h"

#include "c_api/arguments.h"
#include "c_api/guard.h"
#include "cache/option_text.h"
#include "common/limits.h"

namespace tightkv::detail {
namespace {

// From a C field to the member of its C++ struct, whose type says what the field means.

template <class T>
void take(const char* /*name*/, T field, T& to) {
  to = field;
}

template <class T>
void take(const char* /*name*/, T field, std::optional<T>& to) {
  to = unless_default(field);
}

void take(const char* /*name*/, std::int64_t field, std::int64_t& to) {
  if (field != TKV_DEFAULT) to = field;
}

void take(const char* name, std::int64_t field, bool& to) {
  check_range(name, field, 0, 1);
  to = field != 0;
}

void take(const char* name, std::int64_t field, std::optional<std::size_t>& to) {
  if (field < TKV_DEFAULT) {
    refuse(name, " is ", field, "; pass 0 or more, or TKV_DEFAULT for no limit");
  }
  to = unless_default(field);
}

void take(const char* /*name*/, const char* field, std::string& to) {
  if (field != nullptr) to = field;
}

void take(const char* /*name*/, tkv_dtype field, DType& to) { to = dtype_of("options", field); }
void take(const char* name, tkv_format field, Format& to) { to = format_of(name, field); }
void take(const char* name, tkv_format field, std::optional<Format>& to) {
  if (field != TKV_DEFAULT) to = format_of(name, field);
}

template <class Table, class Given, class Options>
void take_all(const Table& table, const Given& given, Options& options) {
  for_each_option(table, [&](const auto& option) {
    if constexpr (!std::is_same_v<decltype(option.c_field), SeveralFields>) {
      take(option.name, given.*option.c_field, options.*option.member);
    }
  });
}

/// C's constants have the values of the enumerators.
template <class Field, class T>
void give(const T& value, const char* /*text*/, Field& to) {
  to = static_cast<Field>(value);
}

void give(const std::string& /*value*/, const char* text, const char*& to) { to = text; }

template <class Field, class T>
void give(const std::optional<T>& value, const char* text, Field& to) {
  if (value) give(*value, text, to);
}

template <class Options, class Table, class Struct>
void set_field(const Table& table, Struct* fields, const char* name, const char* text) {
  Struct copy = sized("options", fields);
  with_option_named(table, &required("name", name), [&](const auto& option) {
    Options parsed;
    parse_value(name, &required("text", text), parsed.*option.member);
    give(parsed.*option.member, text, copy.*option.c_field);
    if (reinterpret_cast<const char*>(&(copy.*option.c_field)) -
            reinterpret_cast<const char*>(&copy) >=
        static_cast<std::ptrdiff_t>(copy.size)) {
      refuse("options has a size of ", copy.size, ", and so no ", name,
             "; build with a newer c_api.h");
    }
  });
  std::memcpy(fields, &copy, std::min(copy.size, sizeof copy));
}

std::optional<Rope> rope_of(const tkv_layer_options& given) {
  if (given.rope_inv_freq == nullptr && given.rope_pairs == 0) {
    return given.no_rope != 0 ? std::optional(Rope::none()) : std::nullopt;
  }
  const auto inv_freq = span_of("rope_inv_freq", given.rope_inv_freq, given.rope_pairs);
  if (given.no_rope != 0) refuse("a layer has both no_rope and rope_inv_freq; set one of them");
  return Rope{{inv_freq.begin(), inv_freq.end()}, given.rope_interleaved};
}

std::optional<Policy> policy_of(const tkv_cache_options& given) {
  if (given.policy == nullptr) {
    if (given.policy_parameter_count != 0 || given.policy_share != TKV_DEFAULT ||
        given.policy_summaries != 0) {
      refuse(
          "policy is null, but policy_parameters, policy_share or policy_summaries is set; name "
          "the policy");
    }
    return std::nullopt;
  }
  check_range("policy_summaries", given.policy_summaries, 0, kMaxSummaries);
  Policy policy{.name = given.policy,
                .share = share_of("policy_share", given.policy_share),
                .summaries = static_cast<int>(given.policy_summaries)};
  for (const tkv_policy_parameter& parameter :
       span_of("policy_parameters", given.policy_parameters, given.policy_parameter_count)) {
    policy.parameters[&required("a policy parameter's name", parameter.name)] = parameter.value;
  }
  return policy;
}

}  // namespace

CacheOptions cache_options_of(const tkv_cache_options* options) {
  const tkv_cache_options given = sized("options", options);
  CacheOptions result{
      .policy = policy_of(given),
      .allocator = {given.allocator.allocate, given.allocator.deallocate, given.allocator.context},
      .parallel_for = {given.parallel_for.run, given.parallel_for.context}};
  take_all(kCacheOptions, given, result);
  take_all(kUnsavedOptions, given, result);
  for_each_sized("layers", given.layers, given.layer_count, [&](const tkv_layer_options& layer) {
    result.layers.push_back({.rope = rope_of(layer)});
    take_all(kLayerOptions, layer, result.layers.back());
  });
  return result;
}

AttendOptions attend_options_of(const tkv_attend_options* options) {
  if (options == nullptr) return {};
  const tkv_attend_options given = sized("options", options);
  return {.scale = unless_zero(given.scale),
          .softcap = unless_zero(given.softcap),
          .sink_logits = span_of("sink_logits", given.sink_logits),
          .lse = span_of("lse", given.lse, given.lse_count),
          .causal = given.non_causal == 0,
          .threads = given.threads == 0 ? std::nullopt : unless_default(given.threads),
          .chunk = unless_zero(given.chunk)};
}

}  // namespace tightkv::detail

using namespace tightkv;
using namespace tightkv::detail;

tkv_status tkv_layer_options_set(tkv_layer_options* options, const char* name, const char* text) {
  return guard([&] { set_field<LayerOptions>(kLayerOptions, options, name, text); });
}

tkv_status tkv_cache_options_set(tkv_cache_options* options, const char* name, const char* text) {
  return guard([&] {
    set_field<CacheOptions>(std::tuple_cat(kCacheOptions, kUnsavedOptions), options, name, text);
  });
}
