#include <array>
#include <cstring>

#include "python/native/bindings.hpp"

namespace cuev::python {
namespace {

template <class Type>
bool is_a(const Error& error) {
  return dynamic_cast<const Type*>(&error) != nullptr;
}

struct Translation {
  const char* name;
  bool (*matches)(const Error&);
  PyObject* type = nullptr;  // kept for good
};

// A type comes before its base.
std::array translations{Translation{"TimeoutError", is_a<TimeoutError>},
                        Translation{"PeerLost", is_a<PeerLost>},
                        Translation{"EndOfStream", is_a<EndOfStream>},
                        Translation{"Closed", is_a<Closed>},
                        Translation{"DaemonLost", is_a<DaemonLost>},
                        Translation{"NotFound", is_a<NotFound>},
                        Translation{"AlreadyExists", is_a<AlreadyExists>},
                        Translation{"LimitExceeded", is_a<LimitExceeded>},
                        Translation{"TimingDisabled", is_a<TimingDisabled>},
                        Translation{"NotRecorded", is_a<NotRecorded>},
                        Translation{"NotComplete", is_a<NotComplete>},
                        Translation{"TicketTooOld", is_a<TicketTooOld>},
                        Translation{"InvalidArgument", is_a<InvalidArgument>},
                        Translation{"CudaError", is_a<CudaError>},
                        Translation{"Error", [](const Error& /*error*/) { return true; }}};

void raise(const Error& error) {
  if (is_a<PeerLost>(error)) withdraw_needless_throw();
  const auto match = [&](const Translation& translation) { return translation.matches(error); };
  const nb::handle type = std::find_if(translations.begin(), translations.end(), match)->type;
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object exception =
      type(nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace")));
  if (const auto* cuda = dynamic_cast<const CudaError*>(&error)) exception.attr("code") = cuda->code();
  if (binding::is_for_earlier_wait(error)) exception.attr("_is_for_earlier_wait") = true;
  PyErr_SetObject(type.ptr(), exception.ptr());
}

}  // namespace

void set_python_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    return;
  } catch (const Error& error) {
    raise(error);
  }
}

void bind_errors() {
  const auto errors = nb::module_::import_("cuev._errors");
  for (Translation& translation : translations) {
    translation.type = nb::object(errors.attr(translation.name)).release().ptr();
  }
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* /*payload*/) { set_python_error(thrown); });
}

}  // namespace cuev::python
