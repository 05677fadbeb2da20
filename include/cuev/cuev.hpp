#pragma once

#include <cuev/channel.hpp>
#include <cuev/client.hpp>
#include <cuev/device.hpp>
#include <cuev/errors.hpp>
#include <cuev/event.hpp>
#include <cuev/event_pool.hpp>
#include <cuev/exit.hpp>
#include <cuev/interrupt.hpp>
#include <cuev/pinned_allocator.hpp>
#include <cuev/queue.hpp>
#include <cuev/shared_buffer.hpp>
#include <cuev/shared_event.hpp>
#include <cuev/trace.hpp>
#include <cuev/waitable.hpp>
