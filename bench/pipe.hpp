#pragma once

#include <array>

#include "support/system_error.hpp"
#include "support/unique_fd.hpp"

namespace cuev::bench {

class Pipe {
 public:
  Pipe() {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0) support::throw_errno("create a pipe");
    out_.reset(ends[0]);
    in_.reset(ends[1]);
  }
  template <class Value>
  void write(const Value& value) const {
    if (::write(in_.get(), &value, sizeof value) != sizeof value) support::throw_errno("write a pipe");
  }
  template <class Value>
  [[nodiscard]] Value read() const {
    Value value{};
    if (::read(out_.get(), &value, sizeof value) != sizeof value) support::throw_errno("read a pipe");
    return value;
  }
  [[nodiscard]] int read_end() const { return out_.get(); }

 private:
  support::UniqueFd out_;
  support::UniqueFd in_;
};

}  // namespace cuev::bench
