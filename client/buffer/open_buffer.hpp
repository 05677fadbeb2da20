#pragma once

#include "client/connection/open_object.hpp"
#include "driver/api.hpp"

namespace cuev::detail {

// One opening of a buffer by this process.
class OpenBuffer : public OpenObject {
 public:
  static std::shared_ptr<OpenBuffer> make(OpenResult opened) { return std::make_shared<OpenBuffer>(opened); }
  explicit OpenBuffer(OpenResult& opened)
      : OpenObject(opened),
        size_(opened.details<proto::BufferDetails>().bytes),
        fd_(std::move(opened.response.fd)) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  void* data();
  void pin();

  // Maps a host buffer, and keeps its bytes at `data()` for as long as the result lasts: after `close`, and
  // in a forked child. It keeps neither the name nor the daemon's opening. Null for a buffer on a GPU.
  [[nodiscard]] std::shared_ptr<const void> keep_mapped();

  // No queued work uses this GPU buffer, and none will. Closing then does not wait for the context's other
  // work, which can hold up the program's own driver calls.
  void mark_unused() { is_unused_ = !gpu().empty(); }

  void close() noexcept;
  void close_inherited() noexcept;

 private:
  void map_locked();
  [[nodiscard]] bool is_pinned() const;

  std::size_t size_;
  std::mutex mapping_;
  std::atomic<void*> data_{nullptr};
  support::UniqueFd fd_;  // until mapped
  std::shared_ptr<support::Mapping> host_memory_;
  std::shared_ptr<void> cuda_memory_;  // pinned or on a GPU, and so slow to free
  bool is_unused_ = false;
  std::uint64_t context_id_ = 0;
  std::optional<CUdevice> home_;  // the GPU that it is mapped or pinned on
};

}  // namespace cuev::detail
