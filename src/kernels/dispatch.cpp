#include <array>
#include <cstdlib>

#include "common/errors.h"
#include "kernels/kernels.h"
#include "tightkv/isa.h"

// Fastest first. Each name is a folder beside this file.
#if defined(__x86_64__)
#define TIGHTKV_FOR_EACH_ISA(X) X(avx512_vnni) X(avx512) X(avx_vnni) X(avx2) X(scalar)
#elif defined(__aarch64__)
#define TIGHTKV_FOR_EACH_ISA(X) X(neon_i8mm) X(neon_dotprod) X(neon) X(scalar)
#else
#define TIGHTKV_FOR_EACH_ISA(X) X(scalar)
#endif

namespace tightkv {
namespace detail {

#define TIGHTKV_DECLARE(isa)     \
  namespace isa {                \
  bool supported();              \
  extern const Kernels kKernels; \
  }
TIGHTKV_FOR_EACH_ISA(TIGHTKV_DECLARE)

namespace {

struct Isa {
  std::string_view name;
  bool (*supported)();
  const Kernels* kernels;
};

#define TIGHTKV_LIST(isa) Isa{#isa, isa::supported, &isa::kKernels},
constexpr std::array kIsas{TIGHTKV_FOR_EACH_ISA(TIGHTKV_LIST)};

const std::vector<Isa>& runnable_isas() {
  static const std::vector<Isa> runnable = [] {
    std::vector<Isa> isas;
    for (const Isa& isa : kIsas) {
      if (isa.supported()) isas.push_back(isa);
    }
    return isas;
  }();
  return runnable;
}

const Isa& active_isa() {
  const char* forced = std::getenv("TIGHTKV_ISA");
  if (forced == nullptr || *forced == '\0') return runnable_isas().front();
  for (const Isa& isa : runnable_isas()) {
    if (isa.name == forced) return isa;
  }
  refuse("TIGHTKV_ISA is \"", forced, "\", which is not an instruction set that this CPU runs; ",
         "unset it, or use one of ", names_in(runnable_isas()));
}

}  // namespace

const Kernels& active_kernels() { return *active_isa().kernels; }

}  // namespace detail

std::string_view isa() { return detail::active_isa().name; }

std::vector<std::string_view> supported_isas() {
  std::vector<std::string_view> names;
  for (const detail::Isa& isa : detail::runnable_isas()) names.push_back(isa.name);
  return names;
}

}  // namespace tightkv
