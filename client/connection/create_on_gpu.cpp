#include "client/connection/create_on_gpu.hpp"

#include <cuev/device.hpp>

#include "client/process/daemon_process.hpp"
#include "driver/gpus.hpp"
#include "driver/memory.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

// A helper can be leaving just as it is asked.
constexpr int kHelperAttempts = 4;

// The variable may have changed since this process started CUDA. Only the driver knows whether a UUID is
// that of a GPU or of a MIG instance.
std::vector<std::vector<std::string>> ways_to_show(const std::string& gpu) {
  const std::string digits = gpu.substr(gpu.find('-'));
  return {{}, {"CUDA_VISIBLE_DEVICES=GPU" + digits}, {"CUDA_VISIBLE_DEVICES=MIG" + digits}};
}

void start_helper(const std::string& socket, const std::string& gpu, support::Deadline deadline) {
  std::optional<std::string> first_failure;
  for (const auto& changes : ways_to_show(gpu)) {
    DaemonProcess run({"--detach", "--socket", socket, "--log-level", "off", "--help-with", gpu}, changes);
    if (!run.await_readiness(deadline)) {
      throw TimeoutError(support::format(
          "the NVIDIA driver did not start on {} in time; check nvidia-smi, or allow longer", gpu));
    }
    if (!run.failure()) return;
    if (!first_failure) first_failure = run.failure();
  }
  throw CudaError(support::format("the daemon cannot use {}, and nor can a helper: {}", gpu, *first_failure),
                  CUDA_ERROR_NO_DEVICE);
}

Response<proto::Opened> make_here(Session& session, proto::Create request, support::Deadline deadline) {
  request.self_made = true;
  support::UniqueFd memory;
  if (request.kind == proto::Kind::buffer)
    memory = driver::allocate_shareable(driver::find_gpu(request.gpu), request.bytes);
  return session.call(request, deadline.left(), std::move(memory));
}

}  // namespace

Response<proto::Opened> create_on_any_gpu(Session& session, proto::Create request, Timeout timeout) {
  const support::Deadline deadline(timeout.duration());
  for (int attempt = 1;; ++attempt) {
    try {
      return session.call(request, deadline.left());
    } catch (const proto::Referral& referral) {
      if (!Device::from_uuid(request.gpu).visible_ordinal()) {
        throw InvalidArgument(
            support::format("{} is not visible to this process, and the daemon cannot use it; check "
                            "CUDA_VISIBLE_DEVICES against `nvidia-smi -L`",
                            request.gpu));
      }
      if (referral.maker() == proto::Maker::client) return make_here(session, std::move(request), deadline);
      if (attempt == kHelperAttempts) throw InvalidArgument(referral.what());
    }
    start_helper(session.socket(), request.gpu, deadline);
  }
}

}  // namespace cuev::detail
