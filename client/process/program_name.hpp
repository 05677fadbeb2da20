// What errors, traces and `cuevctl` call this process.
#pragma once

#include <string>
#include <string_view>

namespace cuev::detail {

std::string program_name();
void set_program_name(std::string_view name);

}  // namespace cuev::detail
