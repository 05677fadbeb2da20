#pragma once

namespace cuev::detail {

// Goes in each turn of a spin.
inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace cuev::detail
