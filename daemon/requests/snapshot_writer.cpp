#include "daemon/requests/snapshot_writer.hpp"

#include <malloc.h>

#include <boost/asio/post.hpp>

#include "daemon/gpu/gpu_exporter.hpp"
#include "support/format.hpp"

namespace cuev::daemon {

void SnapshotWriter::require_room() const {
  if (running_ >= kMaxAtOnce)
    throw LimitExceeded(support::format("the daemon is already writing {} snapshots; try again", kMaxAtOnce));
}

void SnapshotWriter::start(Job job) {
  ++running_;
  step(std::move(job), {});
}

void SnapshotWriter::step(Job job, SnapshotBuilder builder) {
  bool copied = false;
  try {
    copied = builder.copy_some(registry_);
    if (copied) job.add_rows(builder.snapshot());
  } catch (const std::exception& error) {
    return end(job, {proto::failure(job.request, error)});
  }
  if (!copied) {
    return boost::asio::post(io_, [this, job = std::move(job), builder = std::move(builder)]() mutable {
      step(std::move(job), std::move(builder));
    });
  }
  boost::asio::post(
      background_, [this, &io = io_, job = std::move(job), builder = std::move(builder)]() mutable {
        Response response{{.id = job.request}};
        try {
          response.fd = std::make_shared<const support::UniqueFd>(
              proto::write_snapshot(std::move(builder).finish(GpuExporter::kMaxEvents)));
        } catch (const std::exception& error) {
          response.reply = proto::failure(job.request, error);
        }
        ::malloc_trim(0);  // a large snapshot would otherwise double the daemon for good
        boost::asio::post(
            io, [this, job = std::move(job), response = std::move(response)] { end(job, response); });
      });
}

void SnapshotWriter::end(const Job& job, const Response& response) {
  --running_;
  job.done(response);
}

}  // namespace cuev::daemon
