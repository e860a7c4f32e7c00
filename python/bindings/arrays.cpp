#include "arrays.h"

#include <stdexcept>
#include <string>
#include <string_view>

#include "interpreter.h"

namespace tightkv::python {
namespace {

using ops::Element;

/// What `__array_struct__` points to, by NumPy's array interface protocol.
struct ArrayInterface {
  static constexpr int kAligned = 0x100;
  static constexpr int kNotSwapped = 0x200;
  static constexpr int kWriteable = 0x400;

  int two;
  int rank;
  char kind;
  int item_bytes;
  int flags;
  const std::intptr_t* shape;
  const std::intptr_t* strides;  // In bytes.
  void* data;
};

/// Objects that live as long as the interpreter.
nb::handle leak(nb::object object) { return object.release(); }
nb::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

struct Names {
  nb::handle array_struct = intern("__array_struct__");
  nb::handle data_ptr = intern("data_ptr");
  nb::handle dtype = intern("dtype");
  nb::handle is_cpu = intern("is_cpu");
  nb::handle is_neg = intern("is_neg");
  nb::handle layout = intern("layout");
  nb::handle new_empty = intern("new_empty");
  nb::handle shape = intern("shape");
  nb::handle stride = intern("stride");
  nb::handle torch = intern("torch");
};

const Names& names() {
  static const Names instance;
  return instance;
}

/// The parts of a library that are used here. Filled in on first use, under the interpreter's lock.
struct Library {
  nb::handle array_type;
  nb::handle empty;
  nb::handle float32;
  nb::handle float16;
  nb::handle bfloat16;
  nb::handle strided;
  nb::handle increment_version;
};

const Library& numpy() {
  static Library library;
  if (!library.array_type.is_valid()) {
    const nb::module_ module = nb::module_::import_("numpy");
    library.empty = leak(module.attr("empty"));
    library.float32 = leak(module.attr("float32"));
    library.array_type = leak(module.attr("ndarray"));
  }
  return library;
}

/// Null if the program has not imported torch.
const Library* torch() {
  static Library library;
  if (!library.array_type.is_valid()) {
    const nb::object module = nb::steal(PyImport_GetModule(names().torch.ptr()));
    if (!module.is_valid() || !nb::hasattr(module, "Tensor")) return nullptr;
    library = {leak(module.attr("Tensor")),
               {},
               leak(module.attr("float32")),
               leak(module.attr("float16")),
               leak(module.attr("bfloat16")),
               leak(module.attr("strided")),
               leak(module.attr("autograd").attr("graph").attr("increment_version"))};
  }
  return &library;
}

bool is_instance(nb::handle object, nb::handle type) {
  return PyType_IsSubtype(Py_TYPE(object.ptr()), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

std::string text_of(nb::handle object) {
  return surviving_exit([&] { return std::string(nb::str(object).c_str()); });
}

/// The slow way to an element: both libraries give their types the same names.
Element element_named(const char* name, nb::handle array, Array::Kind kind) {
  const std::string dtype = text_of(array.attr(names().dtype));
  constexpr std::array<std::pair<std::string_view, Element>, 6> kOthers{
      {{"int64", Element::kInt64},
       {"int32", Element::kInt32},
       {"uint8", Element::kUInt8},
       {"int8", Element::kInt8},
       {"float8_e4m3fn", Element::kFloat8E4M3},
       {"float8_e5m2", Element::kFloat8E5M2}}};
  const std::string_view bare = std::string_view(dtype).substr(dtype.find('.') + 1);
  std::string expected = "float32, float16 or bfloat16";
  if (kind == Array::Kind::kAny) {
    for (const auto& [known, element] : kOthers) {
      if (known == bare) return element;
    }
    expected += " for values, float32 for scales, and int32 or int64 for indices";
  }
  const std::string text =
      std::string(name) + " has dtype " + dtype + "; convert it to " + expected;
  throw nb::type_error(text.c_str());
}

int checked_rank(const char* name, nb::handle array, std::size_t rank, Array::Kind kind) {
  const bool any = kind == Array::Kind::kAny;
  if (any ? rank <= ops::kMaxRank : rank == 3) return static_cast<int>(rank);
  throw std::invalid_argument(
      std::string(name) + " has shape " + text_of(nb::tuple(array.attr("shape"))) +
      (any ? "; pass at most four axes"
           : "; pass three axes, [tokens, heads, dim], with no batch axis"));
}

const ArrayInterface& interface_of(const nb::object& capsule) {
  return *static_cast<const ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
}

Element numpy_element(const char* name, nb::handle array, const ArrayInterface& layout,
                      Array::Kind kind) {
  if (layout.kind == 'f' && layout.item_bytes == 4) return Element::kFloat32;
  if (layout.kind == 'f' && layout.item_bytes == 2) return Element::kFloat16;
  if (layout.item_bytes == 2 &&
      text_of(array.attr(names().dtype).attr("type").attr("__name__")) == "bfloat16") {
    return Element::kBFloat16;
  }
  return element_named(name, array, kind);
}

void* torch_data(nb::handle tensor) {
  return PyLong_AsVoidPtr(tensor.attr(names().data_ptr)().ptr());
}

}  // namespace

Array::Array(const char* name, nb::handle object, Use use, Kind kind)
    : object_(nb::borrow(object)) {
  if (is_instance(object, numpy().array_type)) {
    read_numpy(name, use, kind);
  } else if (torch() != nullptr && is_instance(object, torch()->array_type)) {
    is_torch_ = true;
    read_torch(name, use, kind);
  } else {
    const std::string text = std::string(name) + " is a " + nb::inst_name(object).c_str() +
                             "; pass a NumPy array or a CPU torch tensor";
    throw nb::type_error(text.c_str());
  }
}

void Array::read_numpy(const char* name, Use use, Kind kind) {
  const nb::object capsule = object_.attr(names().array_struct);
  const ArrayInterface& layout = interface_of(capsule);
  view_.element = numpy_element(name, object_, layout, kind);
  view_.rank = checked_rank(name, object_, layout.rank, kind);
  constexpr int kPlain = ArrayInterface::kAligned | ArrayInterface::kNotSwapped;
  const bool plain = (layout.flags & kPlain) == kPlain;
  if (use == Use::kWrite && (!plain || (layout.flags & ArrayInterface::kWriteable) == 0)) {
    throw std::invalid_argument(std::string(name) +
                                " is read-only, unaligned or byte-swapped; pass a plain array");
  }
  if (!plain) {
    const nb::object native = object_.attr(names().dtype).attr("newbyteorder")("=");
    object_ = surviving_exit([&] { return object_.attr("astype")(native); });
    return read_numpy(name, use, kind);
  }
  view_.data = layout.data;
  for (int axis = 0; axis < view_.rank; ++axis) {
    view_.shape[axis] = layout.shape[axis];
    view_.strides[axis] = layout.strides[axis] / layout.item_bytes;
  }
}

void Array::read_torch(const char* name, Use use, Kind kind) {
  const Library& library = *torch();
  if (!object_.attr(names().is_cpu).is(Py_True)) {
    throw std::invalid_argument(std::string(name) + " is on " + text_of(object_.attr("device")) +
                                ", but tightkv runs on the CPU; move it there with .cpu()");
  }
  const nb::object dtype = object_.attr(names().dtype);
  if (dtype.is(library.float16)) {
    view_.element = Element::kFloat16;
  } else if (dtype.is(library.bfloat16)) {
    view_.element = Element::kBFloat16;
  } else if (!dtype.is(library.float32)) {
    view_.element = element_named(name, object_, kind);
  }
  if (!object_.attr(names().layout).is(library.strided)) {
    throw nb::type_error((std::string(name) + " is not dense; call .to_dense()").c_str());
  }
  // Such a view holds its values with the sign flipped.
  if (object_.attr(names().is_neg)().is(Py_True)) {
    if (use == Use::kWrite) {
      throw std::invalid_argument(std::string(name) + " is a negated view; pass a plain tensor");
    }
    object_ = object_.attr("resolve_neg")();
  }
  const auto shape = nb::borrow<nb::tuple>(object_.attr(names().shape));
  view_.rank = checked_rank(name, object_, shape.size(), kind);
  const auto strides = nb::borrow<nb::tuple>(object_.attr(names().stride)());
  view_.data = torch_data(object_);
  for (int axis = 0; axis < view_.rank; ++axis) {
    view_.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    view_.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  // Autograd must learn that values which it has saved are about to change.
  if (use == Use::kWrite) surviving_exit([&] { library.increment_version(object_); });
}

nb::object Array::empty_like(std::int64_t dim) const {
  const nb::tuple shape = nb::make_tuple(view_.shape[0], view_.shape[1], dim);
  if (is_torch_) return object_.attr(names().new_empty)(shape);
  return numpy().empty(shape, object_.attr(names().dtype));
}

std::pair<nb::object, float*> Array::empty_per_head() const {
  const nb::tuple shape = nb::make_tuple(view_.shape[0], view_.shape[1]);
  if (is_torch_) {
    nb::object tensor = object_.attr(names().new_empty)(shape, nb::arg("dtype") = torch()->float32);
    return {tensor, static_cast<float*>(torch_data(tensor))};
  }
  nb::object array = numpy().empty(shape, numpy().float32);
  return {array, static_cast<float*>(interface_of(array.attr(names().array_struct)).data)};
}

}  // namespace tightkv::python
