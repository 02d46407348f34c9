// Binding the per-step functions straight to CPython. pybind11's overload dispatch would take a
// fifth of the time that they have.
#pragma once

#include <utility>

#include "bindings/bindings.h"
#include "core/error.h"

namespace hwsafe {

void raise_in_python(const Error& error);

namespace detail {

template <auto kFunction, std::size_t... kIndices>
PyObject* fast_call(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) noexcept {
  try {
    if (count != sizeof...(kIndices))
      fail(Fault::kType, "expected ", sizeof...(kIndices), " arguments");
    return kFunction(arguments[kIndices]...).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const Error& error) {
    raise_in_python(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <auto kFunction, std::size_t... kIndices>
PyCFunction as_method(std::index_sequence<kIndices...>) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&fast_call<kFunction, kIndices...>));
}

template <class... Arguments>
constexpr std::size_t arity(py::object (*)(Arguments...)) {
  return sizeof...(Arguments);
}

}  // namespace detail

// `kFunction` takes py::handle arguments and returns a py::object.
template <auto kFunction>
void def_fast(py::module_& module, const char* name) {
  static PyMethodDef methods[] = {
      {name, detail::as_method<kFunction>(std::make_index_sequence<detail::arity(kFunction)>()),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

// What a function returns when it leaves a call to torch's dispatcher, or to another module.
inline py::object declined() { return py::reinterpret_borrow<py::object>(Py_NotImplemented); }

}  // namespace hwsafe
