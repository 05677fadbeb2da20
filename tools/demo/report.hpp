#pragma once

#include "tools/demo/collector.hpp"
#include "tools/demo/sources.hpp"

namespace cuev::demo {

void print_error(const std::string& message);

// These two write only to a terminal.
void show_progress(const Progress& progress, std::size_t files);
void clear_progress();

// One line a whole file, on standard output. Returns false if any could not be read.
bool print_files(const Listing& listing, const Progress& progress);

void print_summary(const Settings& settings, int producers, Progress progress);

}  // namespace cuev::demo
