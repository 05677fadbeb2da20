#pragma once

/// Marks what the shared library exports.
#define CUEV_API __attribute__((visibility("default")))
