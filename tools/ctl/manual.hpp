// What is written from the command line's own definition, and so cannot fall behind it.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace cuev::ctl {

// In roff, for `man`.
std::string manual_page(const CLI::App& app);

// For bash, and for zsh through its `bashcompinit`.
std::string completion_script(const CLI::App& app);

}  // namespace cuev::ctl
