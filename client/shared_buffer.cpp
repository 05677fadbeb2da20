#include <cuev/shared_buffer.hpp>

#include "client/buffer_hold.hpp"
#include "client/handle.hpp"

namespace cuev {

using Handle = detail::Handle<detail::BufferHold>;

SharedBuffer::SharedBuffer(std::shared_ptr<detail::BufferHold> hold)
    : handle_(std::make_unique<Handle>(std::move(hold))) {}
SharedBuffer::SharedBuffer(SharedBuffer&& other) noexcept = default;
SharedBuffer& SharedBuffer::operator=(SharedBuffer&& other) noexcept = default;
SharedBuffer::~SharedBuffer() = default;

void* SharedBuffer::data() const { return Handle::of(handle_).usable().data(); }

void SharedBuffer::pin() const { Handle::of(handle_).usable().pin(); }

std::size_t SharedBuffer::size() const { return Handle::of(handle_).facts().size(); }

const std::string& SharedBuffer::name() const { return Handle::of(handle_).facts().name(); }

std::optional<Device> SharedBuffer::device() const { return Handle::of(handle_).facts().device(); }

Token SharedBuffer::share() const { return Handle::of(handle_).usable().share(); }

void SharedBuffer::close() noexcept {
  if (handle_) handle_->close();
}

}  // namespace cuev
