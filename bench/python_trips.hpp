#pragma once

#include <map>
#include <string>

#include "bench/measure.hpp"

namespace cuev::bench {

// Runs python_trips.py, and returns its figures by the names that it gives them. There are none if the Python
// package is not built, or PyTorch cannot use a GPU.
std::map<std::string, Stats> measure_python_trips();

}  // namespace cuev::bench
