#include <cuev/shared_buffer.hpp>

#include "client/buffer/open_buffer.hpp"
#include "client/connection/fork_aware_handle.hpp"

namespace cuev {

using BufferHandle = detail::ForkAwareHandle<detail::OpenBuffer>;

SharedBuffer::SharedBuffer(std::shared_ptr<detail::OpenBuffer> buffer)
    : handle_(std::make_unique<BufferHandle>(std::move(buffer))) {}
SharedBuffer::SharedBuffer(SharedBuffer&& other) noexcept = default;
SharedBuffer& SharedBuffer::operator=(SharedBuffer&& other) noexcept = default;
SharedBuffer::~SharedBuffer() = default;

void* SharedBuffer::data() const { return BufferHandle::of(handle_).usable().data(); }

void SharedBuffer::pin() const { BufferHandle::of(handle_).usable().pin(); }

std::size_t SharedBuffer::size() const { return BufferHandle::of(handle_).info().size(); }

const std::string& SharedBuffer::name() const { return BufferHandle::of(handle_).info().name(); }

std::optional<Device> SharedBuffer::device() const { return BufferHandle::of(handle_).info().device(); }

Token SharedBuffer::share() const { return BufferHandle::of(handle_).usable().share(); }

void SharedBuffer::close() noexcept {
  if (handle_) handle_->close();
}

}  // namespace cuev
