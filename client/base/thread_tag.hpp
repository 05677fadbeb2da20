#pragma once

namespace cuev::detail {

// Differs between live threads, and costs no call, unlike `std::this_thread::get_id`.
inline const void* thread_tag() {
  [[gnu::tls_model("initial-exec")]] static thread_local char tag = 0;
  return &tag;
}

}  // namespace cuev::detail
