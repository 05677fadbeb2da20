// What a producer and the collector both use: a channel, and a stream at each end.
#pragma once

#include <cuev/cuev.hpp>
#include <optional>
#include <string>

#include "driver/work_stream.hpp"

namespace cuev::demo {

inline constexpr std::size_t kPieceBytes = std::size_t{4} << 20;
inline constexpr std::uint64_t kSlots = 4;

struct Settings {
  std::optional<Device> gpu;  // none: host buffers
  EventKind kind = EventKind::counter;
  std::string prefix;  // of every name, so that demos can run side by side
};

// A message's metadata.
struct PieceHeader {
  enum class Content : std::uint32_t { piece, last_piece };
  Content content;
  int error;  // why the file could not be read to its end
  std::size_t file;
};

Channel create_channel_for(const Client& client, const Settings& settings, int producer);
Channel open_channel_for(const Client& client, const Settings& settings, int producer);

// A stream and its pinned staging memory; with no GPU, the calling thread and plain memory.
class Copier {
 public:
  Copier(const Client& client, const Settings& settings);

  [[nodiscard]] std::byte* staging(std::uint64_t piece) const {
    return static_cast<std::byte*>(staging_.data()) + piece % kSlots * kPieceBytes;
  }
  void upload(void* to, const void* from, std::size_t bytes) const;
  void download(void* to, const void* from, std::size_t bytes) const;
  [[nodiscard]] StreamOrHost stream() const { return stream_ ? StreamOrHost(stream_->get()) : host; }
  void finish() const;

 private:
  std::optional<driver::WorkStream> stream_;
  SharedBuffer staging_;
  Event finished_;
};

// The first messages of each channel carry no data. They time the hand-off.
inline constexpr std::uint64_t kEmptyPieces = 200;

}  // namespace cuev::demo
