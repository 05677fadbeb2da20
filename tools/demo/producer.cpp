#include "tools/demo/producer.hpp"

#include <csignal>

namespace cuev::demo {

void produce(const Settings& settings, int index, const std::vector<Source>& sources,
             std::atomic<std::size_t>& next_file, bool crash) {
  const auto client = Client::connect();
  const auto channel = open_channel_for(client, settings, index);
  const auto producer = channel.producer();
  const Copier copier(client, settings);

  std::uint64_t piece = 1;
  for (; piece <= kEmptyPieces; ++piece) producer.acquire(host).publish(copier.stream(), 0);

  for (std::size_t file = next_file++; file < sources.size(); file = next_file++) {
    Reader reader(sources[file]);
    for (bool last = false; !last; ++piece) {
      Slot slot = producer.acquire(copier.stream());
      channel.synchronize(Ticket{piece - kSlots});  // the upload from this staging memory has finished
      const std::size_t bytes = reader.read({copier.staging(piece), kPieceBytes});
      last = bytes < kPieceBytes;
      if (bytes > 0) copier.upload(slot.data(), copier.staging(piece), bytes);
      const PieceHeader header{last ? PieceHeader::Content::last_piece : PieceHeader::Content::piece,
                               reader.error(), file};
      slot.publish(copier.stream(), bytes, std::as_bytes(std::span(&header, 1)));
      if (crash) std::raise(SIGKILL);
    }
  }
  if (crash) std::raise(SIGKILL);
  channel.synchronize(channel.published());  // before the stream and its staging memory go
}

}  // namespace cuev::demo
