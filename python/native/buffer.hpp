#pragma once

#include <cuev/shared_buffer.hpp>
#include <memory>

namespace cuev::python {

// Every view of the memory shares the buffer, which really closes when the last of them and this have let go.
class Buffer {
 public:
  explicit Buffer(SharedBuffer buffer);

  // Throws `Closed`. Call it with the GIL, which orders it against `close`.
  [[nodiscard]] std::shared_ptr<const SharedBuffer> open() const;
  void close() { open_.reset(); }

 private:
  std::string name_;
  std::shared_ptr<const SharedBuffer> open_;
};

}  // namespace cuev::python
