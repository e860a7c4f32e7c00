#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "interpreter.h"
#include "storage/late_identity.h"
#include "storage/prefix/directory.h"
#include "tightkv/digest.h"
#include "tightkv/prefix_store.h"
#include "vectors.h"

namespace tightkv::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;
using Bytes = PrefixBackend::Bytes;

std::span<const std::byte> bytes_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

nb::bytes to_python(const Bytes& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// A message may quote a path or a damaged file, neither of which need be UTF-8.
nb::object to_python(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

/// Forwards to a Python object with the same methods, whose failures are OSErrors.
class PythonBackend final : public PrefixBackend {
 public:
  explicit PythonBackend(nb::object target) : target_(std::move(target)) {}

  std::vector<bool> contains(const Keys& keys) override {
    return call([&] { return nb::cast<std::vector<bool>>(target_.attr("contains")(keys)); });
  }

  std::vector<std::optional<Bytes>> read(const Keys& keys) override {
    return call([&] {
      std::vector<std::optional<Bytes>> values;
      for (const nb::handle value : target_.attr("read")(keys)) {
        values.emplace_back();
        if (value.is_none()) continue;
        const auto bytes = bytes_of(nb::cast<nb::bytes>(value));
        values.back().emplace(bytes.begin(), bytes.end());
      }
      return values;
    });
  }

  void write(const Keys& keys, std::vector<Bytes> values) override {
    call([&] {
      nb::list list;
      for (Bytes& value : values) list.append(to_python(std::exchange(value, {})));
      target_.attr("write")(keys, list);
    });
  }

  void erase(const Keys& keys) override {
    call([&] { target_.attr("erase")(keys); });
  }

  void touch(const Keys& keys) override {
    call([&] { target_.attr("touch")(keys); });
  }

  void pin(const std::string& name, const Keys& keys) override {
    call([&] { target_.attr("pin")(name, keys); });
  }

  std::size_t trim(std::size_t max_bytes) override {
    return call([&] { return nb::cast<std::size_t>(target_.attr("trim")(max_bytes)); });
  }

 private:
  /// Any other exception, such as KeyboardInterrupt, passes through the store to its caller.
  template <class Call>
  static std::invoke_result_t<Call> call(const Call& body) {
    return with_lock([&] {
      try {
        return body();
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_OSError)) throw;
        throw std::runtime_error(nb::str(error.value()).c_str());
      }
    });
  }

  nb::object target_;
};

void make_store(PrefixStore* self, const Cache& cache, const std::optional<Path>& directory,
                const nb::object& backend, std::size_t max_bytes, double timeout,
                const nb::callable& warn) {
  new (self) PrefixStore(
      cache,
      {.directory = directory.value_or(Path()),
       .backend = backend.is_none() ? nullptr : std::make_shared<PythonBackend>(backend),
       .max_bytes = max_bytes,
       .timeout = std::chrono::duration<double>(timeout),
       .warn = [warn](std::string_view text) { with_lock([&] { warn(to_python(text)); }); }});
}

void bind_errors(nb::module_& module) {
  const nb::exception<SnapshotError> error(module, "SnapshotError", PyExc_ValueError);
  error.attr("__module__") = "tightkv";
  error.attr("__doc__") = "A snapshot is damaged, too new, or from a cache with other settings.";
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* snapshot_error) {
        try {
          std::rethrow_exception(thrown);
        } catch (const SnapshotError& failure) {
          PyErr_SetObject(static_cast<PyObject*>(snapshot_error), to_python(failure.what()).ptr());
        } catch (const std::filesystem::filesystem_error& failure) {
          const nb::tuple arguments =
              nb::make_tuple(failure.code().value(), failure.code().message(),
                             nb::steal(PyUnicode_DecodeFSDefault(failure.path1().c_str())));
          PyErr_SetObject(PyExc_OSError, arguments.ptr());
        }
      },
      error.ptr());
}

/// `load(extra)` without the interpreter's lock, as (sequence, extra).
template <class Load>
std::pair<Sequence, nb::bytes> with_extra(const Load& load) {
  Bytes extra;
  Sequence sequence = without_lock([&] { return load(&extra); });
  return {std::move(sequence), to_python(extra)};
}

void bind_snapshots(nb::module_& module) {
  using Identity = std::optional<std::string>;
  module.def(
      "save",
      [](const Sequence& sequence, const Path& path, const nb::bytes& extra, const Identity& name) {
        without_lock(
            [&, bytes = bytes_of(extra)] { detail::save_as(name, sequence, path, bytes); });
      },
      "sequence"_a, "path"_a, "extra"_a, "identity"_a = nb::none());
  module.def(
      "to_bytes",
      [](const Sequence& sequence, const Identity& name) {
        return to_python(without_lock([&] { return detail::to_bytes_as(name, sequence, {}); }));
      },
      "sequence"_a, "identity"_a = nb::none());
  module.def("load", [](const Cache& cache, const Path& path) {
    return with_extra([&](Bytes* extra) { return cache.load(path, extra); });
  });
  module.def(
      "from_bytes",
      [](const Cache& cache, const Vector<std::uint8_t>& snapshot) {
        return cache.from_bytes(std::as_bytes(span_of(snapshot)));
      },
      Unlocked());
  module.def("digest", [](const Vector<std::uint8_t>& data) {
    const auto hash = without_lock([&] { return digest(std::as_bytes(span_of(data))); });
    return nb::bytes(hash.data(), hash.size());
  });
  module.def("snapshot_settings", [](const Path& path) {
    return to_python(without_lock([&] { return snapshot_settings(path); }));
  });
}

void bind_prefix_store(nb::module_& module) {
  using Ids = Vector<std::int64_t>;
  nb::class_<PrefixStore>(module, "PrefixStore")
      .def("__init__", make_store, "cache"_a, "directory"_a.none(), "backend"_a.none(),
           "max_bytes"_a, "timeout"_a, "warn"_a)
      .def(
          "put",
          [](PrefixStore& self, const Ids& ids, const Sequence& sequence, std::string_view salt,
             bool whole) {
            return whole ? self.put_whole(span_of(ids), sequence, salt)
                         : self.put(span_of(ids), sequence, salt);
          },
          Unlocked())
      .def(
          "get",
          [](PrefixStore& self, const Ids& ids, std::string_view salt, bool whole) {
            return whole ? self.get_whole(span_of(ids), salt) : self.get(span_of(ids), salt);
          },
          Unlocked())
      .def(
          "pin",
          [](PrefixStore& self, const Ids& ids, std::string_view salt) {
            return self.pin(span_of(ids), salt);
          },
          Unlocked())
      .def(
          "unpin",
          [](PrefixStore& self, const Ids& ids, std::string_view salt) {
            self.unpin(span_of(ids), salt);
          },
          Unlocked())
      .def("clear", &PrefixStore::clear, Unlocked())
      .def("stats", [](const PrefixStore& self) {
        const PrefixStats stats = without_lock([&] { return self.stats(); });
        return nb::make_tuple(stats.hits, stats.misses, stats.hit_tokens, stats.bytes);
      });
}

/// For the commands, which handle the entries of any cache.
void bind_directory(nb::module_& module) {
  struct Directory {
    std::shared_ptr<PrefixBackend> backend;
  };
  using Keys = PrefixBackend::Keys;
  nb::class_<Directory>(module, "Directory")
      .def("__init__",
           [](Directory* self, const Path& path) {
             new (self) Directory{detail::directory_backend(
                 path, std::numeric_limits<std::size_t>::max(), std::chrono::hours(1))};
           })
      .def("read",
           [](const Directory& self, const Keys& keys) {
             nb::list values;
             for (const auto& value : without_lock([&] { return self.backend->read(keys); }))
               values.append(value ? nb::object(to_python(*value)) : nb::none());
             return values;
           })
      .def("write",
           [](const Directory& self, const Keys& keys, const std::vector<nb::bytes>& values) {
             std::vector<Bytes> copies;
             copies.reserve(values.size());
             for (const nb::bytes& value : values)
               copies.emplace_back(bytes_of(value).begin(), bytes_of(value).end());
             without_lock([&] { self.backend->write(keys, std::move(copies)); });
           })
      .def(
          "trim",
          [](const Directory& self, std::size_t bytes) { return self.backend->trim(bytes); },
          Unlocked());
}

}  // namespace

void bind_storage(nb::module_& module) {
  bind_errors(module);
  bind_snapshots(module);
  bind_prefix_store(module);
  bind_directory(module);
}

}  // namespace tightkv::python
