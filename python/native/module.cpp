#include "driver/context.hpp"
#include "driver/gpus.hpp"
#include "driver/stream_handle.hpp"
#include "python/native/bindings.hpp"

using namespace cuev;
using namespace cuev::python;

namespace {

void bind_devices(nb::module_& module) {
  module.def(
      "uuid_at", [](int ordinal) { return without_gil([&] { return Device::ordinal(ordinal).uuid(); }); },
      "ordinal"_a);
  module.def("default_uuid", [] { return without_gil([] { return Device::current().uuid(); }); });
  module.def(
      "ordinal_of",
      [](const std::string& uuid) {
        return without_gil([&] { return Device::from_uuid(uuid).visible_ordinal(); });
      },
      "uuid"_a);
  module.def("threads_gpu", [] {
    const bool has_context = driver::started() && driver::current_context() != nullptr;
    return has_context ? std::optional(driver::current_device()) : std::nullopt;
  });
  module.def("may_be_a_stream", driver::may_be_a_stream, "handle"_a);
  module.def("has_started_cuda", &driver::started);
  module.def("process_has_context", [] { return driver::started() && driver::gpu_in_use().has_value(); });
}

void bind_process(nb::module_& module) {
  module.def(
      "set_program_name", [](const nb::bytes& name) { binding::set_program_name(text_of(name)); }, "name"_a);
  module.def(
      "report_failure", [](const nb::bytes& cause) { binding::report_failure(text_of(cause)); }, "cause"_a);
  module.def("has_stuck_stream", binding::has_stuck_stream);
  module.def("limit_exit", binding::limit_exit);
  module.def("prepare_for_exit", [] {
    const GilReleased released;
    prepare_for_exit();
  });
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's own
NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a daemon thread that is still waiting at exit keeps its objects
  module.attr("version") = CUEV_VERSION;
  module.attr("peer_lost_exit_status") = peer_lost_exit_status;
  bind_errors();
  bind_broken_waits(module);
  bind_waits(module);
  bind_events(module);
  bind_buffer(module);
  bind_channel(module);
  bind_queue(module);
  bind_client(module);
  bind_host_memory(module);
  bind_task_queue(module);
  bind_answer_reader(module);
  bind_upload(module);
  bind_devices(module);
  bind_process(module);
}
