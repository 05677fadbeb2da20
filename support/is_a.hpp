#pragma once

#include <exception>

namespace cuev::support {

template <class Type>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Type*>(&error) != nullptr;
}

}  // namespace cuev::support
