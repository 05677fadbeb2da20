#include "support/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <boost/interprocess/anonymous_shared_memory.hpp>

#include "support/system_error.hpp"

namespace cuev::support {
namespace {

namespace bip = boost::interprocess;

struct MappableDescriptor {
  int fd;
  [[nodiscard]] bip::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
};

template <class Map>
Mapping checked(std::size_t bytes, Map map) {
  try {
    return map();
  } catch (const bip::interprocess_exception& error) {
    errno = error.get_native_error();
    throw_errno("map {} bytes of shared memory", bytes);
  }
}

}  // namespace

UniqueFd create_sealed_memory(const char* label, std::size_t bytes) {
  UniqueFd fd(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("create {} bytes of shared memory", bytes);
  }
  return fd;
}

Mapping map_shared(int fd, std::size_t offset, std::size_t bytes) {
  return checked(bytes, [&] {
    return Mapping(MappableDescriptor{fd}, bip::read_write, static_cast<bip::offset_t>(offset), bytes);
  });
}

Mapping map_anonymous(std::size_t bytes) {
  return checked(bytes, [&] { return bip::anonymous_shared_memory(bytes); });
}

}  // namespace cuev::support
