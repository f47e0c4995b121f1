// Binds a kernel so that Python gives each field of its argument struct by name.
//
// The binding does not run the kernel. It fills the struct and returns a Call, which a tape can keep and run again
// without converting anything. nanobind raises TypeError for a field that is missing, unknown or of the wrong type.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <functional>
#include <type_traits>

namespace faithsum {

namespace nb = nanobind;

// A kernel with its arguments. It holds addresses, not tensors: the caller keeps those alive.
struct Call {
  std::function<void()> run;
};

template <class Args, class T> struct Field {
  const char* name;
  T Args::*member;
};
template <class Args, class T> Field(const char*, T Args::*) -> Field<Args, T>;

// Names a member of the struct that `Args` stands for where this is written.
#define FIELD(name) faithsum::Field{#name, &Args::name}

// A pointer field takes a tensor or None. Asking the tensor for its address keeps torch out of the build.
template <class T> using Given = std::conditional_t<std::is_pointer_v<T>, nb::handle, T>;

inline void* address_of(const char* field, nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::object address = nb::steal(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr));
  if (address.is_valid()) return reinterpret_cast<void*>(nb::cast<uintptr_t>(address));
  nb::python_error cause;
  nb::raise_from(cause, PyExc_TypeError, "%s must be a tensor or None", field);
}

template <class Args, class T> void fill(Args& args, Field<Args, T> field, Given<T> given) {
  if constexpr (std::is_pointer_v<T>)
    args.*field.member = static_cast<T>(address_of(field.name, given));
  else
    args.*field.member = given;
}

// Whether a struct has more members than the types listed, which is so if it takes one more initialiser.
struct Anything {
  template <class T> operator T() const;
};
template <class Args, class... T> auto has_more(int) -> decltype(Args{T{}..., Anything{}}, std::true_type{});
template <class Args, class... T> std::false_type has_more(...);

// Defines scope.name(dtype, where, **fields) -> Call, where `where` is a count of threads or a CUDA stream.
// `Self` is the class of a method, or nothing. bind(self..., dtype, where, args) returns the function to run.
template <class... Self, class Scope, class Bind, class Args, class... T>
void define_call(Scope& scope, const char* name, Bind bind, Field<Args, T>... fields) {
  static_assert(!decltype(has_more<Args, T...>(0))::value, "every member of the struct must be listed");
  auto prepare = [=](Self... self, int dtype, uintptr_t where, Given<T>... given) {
    Args args{};
    (fill(args, fields, given), ...);
    return Call{bind(self..., dtype, where, args)};
  };
  scope.def(name, prepare, nb::arg("dtype"), nb::arg("where"), nb::kw_only(), nb::arg(fields.name).none()...);
}

}  // namespace faithsum
