#include "daemon/gpu/helper_link.hpp"

namespace cuev::daemon {

using boost::system::error_code;

HelperLink::HelperLink(Connection::Socket socket, std::string gpu, std::function<void()> on_end)
    : socket_(std::move(socket)), gpu_(std::move(gpu)), on_end_(std::move(on_end)) {}

void HelperLink::start() {
  send({.operation = proto::Hello{}});
  read();
}

void HelperLink::make(const proto::Create& request, GpuWorker::Callback done) {
  if (jobs_.empty()) last_progress_ = Clock::now();
  jobs_.emplace(++last_id_, Job{request.bytes, std::move(done)});
  send({last_id_, proto::Create{.kind = request.kind, .bytes = request.bytes}});
}

Clock::duration HelperLink::busy_for(Clock::time_point now) const {
  return jobs_.empty() ? Clock::duration{} : now - std::min(now, last_progress_);
}

void HelperLink::close() { const Connection::Socket closing = std::move(socket_); }

void HelperLink::send(const proto::Request& request) {
  const bool was_idle = outbox_.empty();
  outbox_ += proto::encode(request);
  if (was_idle) flush();
}

// If the helper has gone, reading finds that out.
void HelperLink::flush() {
  outbox_.erase(0, proto::send_some(socket_.native_handle(), outbox_).value_or(outbox_.size()));
  if (outbox_.empty()) return;
  socket_.async_wait(Connection::Socket::wait_write,
                     [this, self = shared_from_this()](const error_code& /*error*/) { flush(); });
}

void HelperLink::read() {
  socket_.async_wait(Connection::Socket::wait_read,
                     [this, self = shared_from_this()](const error_code& error) {
                       if (!socket_.is_open()) return;
                       bool connected = !error && proto::receive_some(socket_.native_handle(), lines_, fds_);
                       try {
                         while (const auto line = lines_.take_line()) deliver(proto::ReceivedReply(*line));
                       } catch (const Error&) {
                         connected = false;
                       }
                       if (connected) return read();
                       close();
                       on_end_();
                     });
}

void HelperLink::deliver(const proto::ReceivedReply& reply) {
  auto job = jobs_.extract(reply.id());
  if (!job) throw InvalidArgument("nothing asked for that reply");
  last_progress_ = Clock::now();
  if (reply.failed()) return job.mapped().done(nullptr, reply.as<proto::Failure>());

  auto resources = std::make_shared<ObjectResources>();
  resources->gpu = gpu_;
  resources->helper = this;
  if (reply.has_fd() && !fds_.empty()) {
    resources->bytes = job.mapped().bytes;
    resources->memory = std::move(fds_.front());
    fds_.pop_front();
  } else {
    resources->handle = reply.as<proto::Exported>().handle;
    const auto release_event = [link = weak_from_this(), id = reply.id()](void* /*link*/) {
      if (const auto self = link.lock()) self->send({.operation = proto::Close{id}});
    };
    resources->exported_event = std::shared_ptr<void>(static_cast<void*>(this), release_event);
  }
  job.mapped().done(std::move(resources), {});
}

}  // namespace cuev::daemon
