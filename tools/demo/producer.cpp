#include "tools/demo/producer.hpp"

#include <csignal>

namespace cuev::demo {

void produce(const Settings& settings, int producer, const std::vector<Source>& sources,
             std::atomic<std::size_t>& next_file, bool crash) {
  const auto client = Client::connect();
  const auto route = Route::open_as_producer(client, settings, producer);
  const Mover mover(client, settings);

  std::uint64_t piece = 1;
  for (; piece <= kEmptyPieces; ++piece) {
    mover.record(route.ready);
    route.free.synchronize(Ticket{piece});
  }

  const auto send = [&](const Label& label) {
    mover.block(route.free, Ticket{piece - kSlots});
    route.label(piece) = label;
    if (label.bytes > 0) mover.upload(route.slot(piece), mover.staging(piece), label.bytes);
    mover.record(route.ready);
    ++piece;
  };

  for (std::size_t file = next_file++; file < sources.size(); file = next_file++) {
    Reader reader(sources[file]);
    for (bool last = false; !last;) {
      route.ready.synchronize(Ticket{piece - kSlots});  // the upload from this staging slot has finished
      const std::size_t bytes = reader.read({mover.staging(piece), kPieceBytes});
      last = bytes < kPieceBytes;
      send({last ? Label::Content::last_piece : Label::Content::piece, reader.error(), file, bytes});
      if (crash) std::raise(SIGKILL);
    }
  }
  if (crash) std::raise(SIGKILL);
  send({Label::Content::no_more_files, 0, 0, 0});
}

}  // namespace cuev::demo
