#include "tools/demo/sources.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cuev/errors.hpp>

#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::demo {
namespace {

namespace fs = std::filesystem;

std::error_code list_folder(const fs::path& root, const fs::path& relative, Listing& listing,
                            std::vector<fs::path>& folders) {
  std::error_code error;
  for (fs::directory_iterator entry(root / relative, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const fs::path name = relative / entry->path().filename();
    std::error_code unreadable;
    const fs::file_status status = entry->status(unreadable);
    if (unreadable) {
      listing.errors.push_back(cannot_read(entry->path(), unreadable.value()));
    } else if (fs::is_regular_file(status)) {
      listing.sources.push_back({name, entry->path()});
    } else if (fs::is_directory(status) && !entry->is_symlink(unreadable)) {
      folders.push_back(name);
    }
  }
  return error;
}

}  // namespace

std::string cannot_read(const fs::path& path, int error) {
  return support::format("cannot read {}: {}", support::quote(path.native()),
                         std::generic_category().message(error));
}

Listing list_files(const fs::path& root) {
  std::error_code ignored;
  if (fs::is_regular_file(root, ignored)) return {{{root.filename(), root}}, {}};

  Listing listing;
  std::vector<fs::path> folders;
  if (const auto error = list_folder(root, {}, listing, folders))
    throw Error(cannot_read(root, error.value()));
  while (!folders.empty()) {
    const fs::path folder = std::move(folders.back());
    folders.pop_back();
    if (const auto error = list_folder(root, folder, listing, folders)) {
      listing.errors.push_back(cannot_read(root / folder, error.value()));
    }
  }
  std::sort(listing.sources.begin(), listing.sources.end(),
            [](const Source& left, const Source& right) { return left.name < right.name; });
  return listing;
}

Listing generated_files() {
  Listing listing;
  for (std::uint64_t i = 0; i < 8; ++i) {
    listing.sources.push_back({support::format("generated/{}.bin", i), {}, i * 5'000'000});
  }
  return listing;
}

Reader::Reader(const Source& source) : source_(source) {
  if (source.path.empty()) return;
  file_.reset(::open(source.path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file_) error_ = errno;
}

std::size_t Reader::read(std::span<std::byte> into) {
  if (source_.path.empty()) return generate(into);
  std::size_t filled = 0;
  while (filled < into.size() && error_ == 0) {
    const ssize_t bytes = ::read(file_.get(), into.data() + filled, into.size() - filled);
    if (bytes == 0) break;
    if (bytes > 0) filled += static_cast<std::size_t>(bytes);
    if (bytes < 0 && errno != EINTR) error_ = errno;
  }
  return filled;
}

std::size_t Reader::generate(std::span<std::byte> into) {
  const std::size_t bytes = std::min<std::uint64_t>(into.size(), source_.generated_bytes - generated_);
  for (std::byte& byte : into.first(bytes)) {
    // Multiplying by the golden ratio scatters the positions, so that no two pieces are alike.
    byte = static_cast<std::byte>((source_.generated_bytes + generated_++) * 0x9e3779b97f4a7c15 >> 56);
  }
  return bytes;
}

}  // namespace cuev::demo
