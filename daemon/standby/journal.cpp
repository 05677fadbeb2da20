#include "daemon/standby/journal.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <nlohmann/json.hpp>

#include <sstream>

#include "daemon/base/linkable_memory.hpp"
#include "proto/codec.hpp"
#include "support/system_error.hpp"

namespace cuev::daemon {
namespace {

using nlohmann::json;

constexpr std::size_t kFewestBytesOfPatches = std::size_t{1} << 20;

struct flock whole_file() {
  struct flock range {};
  range.l_type = F_WRLCK;
  return range;
}

std::size_t write_line(int file, std::size_t offset, const json& object) {
  const std::string line = proto::codec::line_of(object);
  if (::pwrite(file, line.data(), line.size(), static_cast<off_t>(offset)) !=
      static_cast<ssize_t>(line.size()))
    support::throw_errno("write the journal");
  return line.size();
}

void clear_file(const support::UniqueFd& file) {
  [[maybe_unused]] const int result = ::ftruncate(file.get(), 0);
}

json read_state(int file) {
  std::string text(static_cast<std::size_t>(::lseek(file, 0, SEEK_END)), '\0');
  if (::pread(file, text.data(), text.size(), 0) != static_cast<ssize_t>(text.size()))
    support::throw_errno("read the journal");
  text.resize(text.rfind('\n') + 1);
  json state;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) state.merge_patch(json::parse(line));
  return state;
}

}  // namespace

Journal::Journal(bool linkable) : is_linkable_(linkable) {
  for (support::UniqueFd& file : files_) {
    if (linkable) file = try_create_linkable_memory(0);
    if (!file) file.reset(::memfd_create("cuev-journal", MFD_CLOEXEC));
    if (!file) support::throw_errno("create a journal");
  }
  if (!try_lock(files_[0].get())) support::throw_errno("lock the journal");
}

bool Journal::has_writer(int first_file) {
  auto range = whole_file();
  return ::fcntl(first_file, F_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

bool Journal::try_lock(int first_file) {
  auto range = whole_file();
  return ::fcntl(first_file, F_SETLK, &range) == 0;
}

Journal::Journal(Files files, json& state, bool linkable) : files_(std::move(files)), is_linkable_(linkable) {
  state = nullptr;
  for (const support::UniqueFd& file : files_) {
    json found = read_state(file.get());
    if (found.is_null() || found.at("epoch") < epoch_) continue;
    found.at("epoch").get_to(epoch_);
    state = std::move(found);
  }
}

bool Journal::wants_rewrite() const { return bytes_ > 2 * state_bytes_ + kFewestBytesOfPatches; }

void Journal::rewrite(json state) {
  state["epoch"] = ++epoch_;
  clear_file(files_.at(epoch_ % 2));
  bytes_ = state_bytes_ = write_line(files_.at(epoch_ % 2).get(), 0, state);
  clear_file(files_.at(1 - epoch_ % 2));
  if (!is_linkable_) return;
  // Another program may fill /dev/shm. This is room for the patches, and for the state that they lead to.
  for (const support::UniqueFd& file : files_)
    ::fallocate(file.get(), FALLOC_FL_KEEP_SIZE, 0,
                static_cast<off_t>(2 * (state_bytes_ + kFewestBytesOfPatches)));
}

void Journal::append(const json& patch) { bytes_ += write_line(files_.at(epoch_ % 2).get(), bytes_, patch); }

void Journal::end() noexcept {
  for (const support::UniqueFd& file : files_) clear_file(file);
}

}  // namespace cuev::daemon
