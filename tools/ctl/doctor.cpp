#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "driver/files.hpp"
#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"
#include "tools/ctl/daemons.hpp"
#include "tools/ctl/mps/mps_probe.hpp"
#include "tools/ctl/output.hpp"
#include "tools/ctl/self_test.hpp"

namespace cuev::ctl {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using support::quote;

constexpr Timeout kSelfTestTimeout = 60s;
constexpr std::uint64_t kMiB = 1 << 20;
constexpr rlim_t kFewDescriptors = 1024;

// What a check that has not failed has to say. A failure is an `Error`, as "what happened; the cure".
struct Finding {
  std::string detail;
  bool is_note = false;
};

class Doctor {
 public:
  explicit Doctor(const Options& options) : options_(options) {}

  bool run() {
    check("driver", "check nvidia-smi, and reinstall the driver if that fails too",
          [&] { return find_gpus(); });
    check("socket", "choose another with CUEV_SOCKET", [&] { return find_daemon(); });
    check("/dev/shm", "mount a tmpfs there that you can write to", [&] { return check_shm(); });
    check("limits", "close what is not in use", [&] { return check_limits(); });
    check("host counter", "restart the daemon", [&] {
      return client_ ? self_test(std::nullopt, EventKind::counter)
                     : Finding{"not tried, since it needs a daemon", true};
    });
    for (std::size_t i = 0; i < gpus_.size(); ++i) check_gpu(i);
    if (!gpus_.empty())
      check("MPS", "restart its server, or unset CUDA_MPS_PIPE_DIRECTORY", [&] { return check_mps(); });
    if (options_.json) print({{"ok", healthy_}, {"checks", checks_}});
    return healthy_;
  }

 private:
  template <class Check>
  void check(const std::string& name, const char* usual_remedy, const Check& run_check) {
    Json& entry = checks_.emplace_back(Json{{"name", name}});
    try {
      const Finding finding = run_check();
      entry.update(
          {{"result", finding.is_note ? "note" : "ok"}, {"detail", finding.detail}, {"cure", nullptr}});
    } catch (const std::exception& error) {
      healthy_ = false;
      const std::string text = error.what();
      const std::size_t split = text.find("; ");
      entry.update({{"result", "failed"},
                    {"detail", text.substr(0, split)},
                    {"cure", split != std::string::npos ? text.substr(split + 2) : usual_remedy}});
    }
    if (options_.json) return;
    std::string result = entry["result"];
    result.resize(8, ' ');
    std::cout << result << name << ": " << entry["detail"].get<std::string>() << '\n';
    if (!entry["cure"].is_null()) std::cout << "        Cure: " << entry["cure"].get<std::string>() << '\n';
    std::cout.flush();
  }

  void check_gpu(std::size_t i) {
    // Once it is known, nothing more is tried, since every self-test needs two processes on the GPU.
    std::optional<Finding> exclusive;
    const auto try_kind = [&](EventKind kind) {
      try {
        if (!exclusive) return self_test(gpus_[i], kind);
      } catch (const GpuIsExclusive& reason) {
        exclusive = Finding{support::format("not tried, since {}", reason.what()), true};
      }
      return *exclusive;
    };
    constexpr const char* cure = "check with nvidia-smi that the GPU has free memory and allows compute";
    check(support::format("GPU {} counter", i), cure, [&] { return try_kind(EventKind::counter); });
    check(support::format("GPU {} ipc event", i), cure, [&] { return try_kind(EventKind::ipc); });
  }

  Finding find_gpus() {
    for (int i = 0; i < Device::count(); ++i) gpus_.push_back(Device::ordinal(i));
    if (!gpus_.empty())
      return {support::format("it has all that cuev calls, and shows {} GPU(s)", gpus_.size())};
    const char* why =
        std::getenv("CUDA_VISIBLE_DEVICES") != nullptr ? ", perhaps because of CUDA_VISIBLE_DEVICES" : "";
    return {support::format("there is no GPU{}. Counters and host buffers work without one", why), true};
  }

  Finding find_daemon() {
    std::string socket;
    try {
      socket = find_sockets(options_).front();
    } catch (const DaemonLost&) {
      return check_idle_socket(proto::socket_path(options_.socket));
    }
    snapshot_ = snapshot(options_, socket);
    client_ = connect(options_, socket);
    return {support::format("cuevd {} answers at {}", support::printable(snapshot_.daemon.version),
                            quote(socket))};
  }

  static Finding check_idle_socket(const fs::path& socket) {
    if (support::environment("CUEV_AUTOSTART") == "0")
      throw Error(support::format("no daemon listens on {}; start cuevd, or unset CUEV_AUTOSTART",
                                  quote(socket.native())));
    if (fs::exists(socket) && !fs::is_socket(socket))
      throw Error(quote(socket.native()) + " is not a socket; remove it, or choose another with CUEV_SOCKET");
    // A daemon makes the socket's own folder.
    const fs::path folder =
        fs::exists(socket.parent_path()) ? socket.parent_path() : socket.parent_path().parent_path();
    if (::access(folder.c_str(), W_OK | X_OK) != 0)
      support::throw_errno("make a socket under {}", quote(folder.native()));
    return {support::format("no daemon listens on {} now. The first client will start one",
                            quote(socket.native())),
            true};
  }

  [[nodiscard]] Finding check_shm() const {
    struct statvfs room {};
    const bool writable =
        ::access(driver::kFilesFolder, W_OK | X_OK) == 0 && ::statvfs(driver::kFilesFolder, &room) == 0;
    const std::uint64_t free = std::uint64_t{room.f_bavail} * room.f_frsize;
    if (free >= kMiB) return {support::format("{} MiB free", free / kMiB)};
    const std::string trouble = writable ? "it has under 1 MiB free" : "it cannot be written to";
    if (gpus_.empty()) return {trouble + ", which matters only for ipc events", true};
    throw Error(trouble + ", and ipc events need it" +
                (writable ? "; remove old files there, or give it more (docker run --shm-size)" : ""));
  }

  [[nodiscard]] Finding check_limits() const {
    rlimit descriptors{};
    ::getrlimit(RLIMIT_NOFILE, &descriptors);
    Finding finding{support::format("`ulimit -n` is {} and `ulimit -Hn` is {}", descriptors.rlim_cur,
                                    descriptors.rlim_max),
                    descriptors.rlim_max < kFewDescriptors};
    if (finding.is_note) finding.detail += ", which allows a daemon few clients and buffers";
    auto limits = snapshot_.usage;
    for (const auto& gpu : snapshot_.gpus)
      limits.push_back({"ipc events on " + gpu.uuid, gpu.ipc_events, gpu.ipc_limit});
    for (const auto& [what, used, limit] : limits) {
      if (used * 10 < limit * 9) continue;
      const std::string use =
          support::format("the daemon has {} of its {} {}", used, limit, support::printable(what));
      if (used >= limit)
        throw Error(
            use +
            "; close some (see `cuevctl list`), or start cuevd with a larger --max-events or `ulimit -Hn`");
      finding = {support::format("{}, and {}", finding.detail, use), true};
    }
    return finding;
  }

  [[nodiscard]] Finding check_mps() const {
    if (probe_mps(support::Deadline(options_.timeout(kSelfTestTimeout).duration())).uses_mps)
      return {"it is in use. A process that faults or is killed can harm the others on its GPU"};
    return {
        "it is not in use, so the GPU switches between processes. On an H200, `cuevctl run --mps` takes a "
        "round trip between two processes' kernels from about 290 to about 13 microseconds",
        true};
  }

  [[nodiscard]] Finding self_test(const std::optional<Device>& gpu, EventKind kind) const {
    run_self_test(client_, gpu, kind, options_.timeout(kSelfTestTimeout));
    return {support::format("passed between two processes{}{}", gpu ? " on " + gpu->uuid() : "",
                            client_ ? "" : ", with no daemon")};
  }

  const Options& options_;
  Json checks_ = Json::array();
  bool healthy_ = true;
  std::vector<Device> gpus_;
  proto::Snapshot snapshot_;
  std::optional<Client> client_;
};

}  // namespace

bool doctor(const Options& options) { return Doctor(options).run(); }

}  // namespace cuev::ctl
