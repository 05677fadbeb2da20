// One producer's way to the consumer. Piece n travels in slot n % kSlots: the producer fills the slot and
// records ticket n of `ready`, and the consumer empties it and records ticket n of `free`.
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

// Says what a slot holds. Written on the host before the record, so it is good once the ticket is issued.
struct Label {
  enum class Content : std::uint32_t { piece, last_piece, no_more_files };
  Content content;
  int error;  // why the file could not be read to its end
  std::size_t file;
  std::size_t bytes;
};

struct Route {
  static Route create(const Client& client, const Settings& settings, int producer);
  static Route open_as_producer(const Client& client, const Settings& settings, int producer);

  [[nodiscard]] std::byte* slot(std::uint64_t piece) const {
    return static_cast<std::byte*>(slots.data()) + piece % kSlots * kPieceBytes;
  }
  [[nodiscard]] Label& label(std::uint64_t piece) const {
    return static_cast<Label*>(labels.data())[piece % kSlots];
  }

  SharedEvent ready;
  SharedEvent free;
  SharedBuffer slots;
  SharedBuffer labels;
};

// A stream and its pinned staging memory; with no GPU, the calling thread and plain memory.
class Mover {
 public:
  Mover(const Client& client, const Settings& settings);

  [[nodiscard]] std::byte* staging(std::uint64_t piece) const {
    return static_cast<std::byte*>(staging_.data()) + piece % kSlots * kPieceBytes;
  }
  void upload(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void download(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void record(const SharedEvent& event) const;
  void block(const SharedEvent& event, Ticket ticket) const;

 private:
  std::optional<driver::WorkStream> stream_;
  SharedBuffer staging_;
};

// The first tickets of each route carry no data. They time the hand-off.
inline constexpr std::uint64_t kEmptyPieces = 200;

}  // namespace cuev::demo
