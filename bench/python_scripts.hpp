#pragma once

#include <map>
#include <string>

#include "bench/measure.hpp"

namespace cuev::bench {

// The figures that a script in this folder writes, by name. Empty if there is no PyTorch that can use a GPU.
std::map<std::string, Stats> measure_in_python(const std::string& script, int count);

}  // namespace cuev::bench
