// Turns each of cuev's errors into the exception of the same name in cuev/_errors.py.
#include <cstring>

#include "python/native/bindings.hpp"

namespace cuev::python {
namespace {

// A copy of that module's names, which is never freed, since the module is emptied at exit.
PyObject* types_by_name = nullptr;

nb::handle python_type_of(const Error& error) {
  PyObject* type = PyDict_GetItemString(types_by_name, error.type_name());
  return type != nullptr ? type : PyDict_GetItemString(types_by_name, "Error");
}

}  // namespace

nb::object to_python_exception(const Error& error) {
  if (dynamic_cast<const PeerLost*>(&error) != nullptr) withdraw_redundant_throw();
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  nb::object exception =
      python_type_of(error)(nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace")));
  if (const auto* cuda = dynamic_cast<const CudaError*>(&error)) exception.attr("code") = cuda->code();
  if (binding::is_for_earlier_wait(error)) exception.attr("_is_for_earlier_wait") = true;
  return exception;
}

void set_python_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    return;
  } catch (const Error& error) {
    const nb::object exception = to_python_exception(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

void bind_errors() {
  types_by_name = nb::module_::import_("cuev._errors").attr("__dict__").attr("copy")().release().ptr();
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* /*payload*/) { set_python_error(thrown); });
}

}  // namespace cuev::python
