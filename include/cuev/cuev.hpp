#pragma once

#include <cuev/client.hpp>
#include <cuev/device.hpp>
#include <cuev/errors.hpp>
#include <cuev/shared_buffer.hpp>
#include <cuev/shared_event.hpp>
