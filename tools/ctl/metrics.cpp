#include <iostream>

#include "proto/socket_path.hpp"
#include "support/text.hpp"
#include "tools/ctl/output.hpp"
#include "tools/ctl/snapshot_index.hpp"

namespace cuev::ctl {
namespace {

class Metrics {
 public:
  void add(const std::string& name, const char* help, Json labels, const Json& value) {
    labels["socket"] = socket;
    Json& family = families_[name];
    if (family.is_null()) {
      family = {
          {"name", "cuev_" + name}, {"type", name.ends_with("_total") ? "counter" : "gauge"}, {"help", help}};
    }
    family["samples"].push_back({{"labels", std::move(labels)}, {"value", value}});
  }

  Json take() {
    Json list = Json::array();
    for (auto& [name, family] : families_) list.push_back(std::move(family));
    return list;
  }

  std::string socket;

 private:
  std::map<std::string, Json> families_;
};

void add_daemon(Metrics& metrics, const proto::Snapshot& snapshot) {
  metrics.add("info", "The daemon's version.", {{"version", snapshot.daemon.version}}, 1);
  metrics.add("uptime_seconds", "How long the daemon has run.", {},
              seconds_from_ms(snapshot.daemon.uptime_ms));
  for (const auto& usage : snapshot.usage) {
    metrics.add("used", "How much of a limit is in use.", {{"what", usage.what}}, usage.used);
    metrics.add("limit", "A limit of the daemon.", {{"what", usage.what}}, usage.limit);
  }
  for (const auto& gpu : snapshot.gpus) {
    const Json labels{{"gpu", gpu.uuid}};
    metrics.add("gpu_ipc_events", "The ipc events on a GPU.", labels, gpu.ipc_events);
    metrics.add("gpu_ipc_limit", "How many ipc events a GPU can have.", labels, gpu.ipc_limit);
    metrics.add("gpu_buffer_bytes", "The shared buffers on a GPU.", labels, gpu.buffer_bytes);
    metrics.add("gpu_busy_seconds", "How long the daemon's current driver call has lasted.", labels,
                seconds_from_ms(gpu.busy_ms));
  }
}

void add_consumers(Metrics& metrics, const SnapshotIndex& index, const Object& channel, Json labels) {
  for (const Consumer& consumer : index.consumers_of(channel)) {
    labels["consumer"] = std::to_string(consumer.done->id);
    labels["pid"] = std::to_string(consumer.process->pid);
    metrics.add("consumer_released_total", "Messages that a consumer has released.", labels,
                consumer.done->completed);
    metrics.add("consumer_holding_up_seconds", "How long the current wait for its release has lasted.",
                labels, consumer.holding_up);
  }
}

void add_queue_gauges(Metrics& metrics, const SnapshotIndex& index, const Object& queue, const Json& labels) {
  metrics.add("queue_items", "The items that are in a queue.", labels, queue.issued - queue.completed);
  metrics.add("queue_max_items", "How many it may hold, or 0 for any number.", labels, queue.slots);
  metrics.add("queue_host_bytes", "Its shared memory on the host.", labels, queue.bytes);
  metrics.add("queue_gpu_bytes", "Its shared memory on GPUs.", labels, queue.gpu_bytes);
  metrics.add("queue_producers", "The processes that put into it.", labels,
              index.side_of(queue, true).size());
  metrics.add("queue_consumers", "The processes that get from it.", labels,
              index.side_of(queue, false).size());
}

// `event` has the tickets: the object itself, or a channel's `ready` event. Two objects can have had one
// name.
void add_object(Metrics& metrics, const SnapshotIndex& index, const Object& object, const Object* event) {
  const Json labels{{"name", object.name}, {"kind", name_of(object.kind)}, {"id", std::to_string(object.id)}};
  metrics.add("holders", "How many times an object is open.", labels, index.openings_of(object).size());
  if (event == nullptr) return metrics.add("buffer_bytes", "A buffer's size.", labels, object.bytes);
  const auto waits = index.waits_on(object);
  metrics.add("issued_total", "Tickets or messages issued, or items put.", labels, event->issued);
  metrics.add("completed_total", "Tickets or messages completed, or items taken.", labels, event->completed);
  metrics.add("broken", "Whether an event, a channel or a queue is broken.", labels,
              event->health == proto::Health::broken ? 1 : 0);
  metrics.add("waiters", "The waits that are pending on it.", labels, waits.size());
  metrics.add("longest_wait_seconds", "How long the oldest of them has lasted.", labels,
              waits.empty() ? 0.0 : waits.front()->seconds);
  if (object.kind == proto::Kind::channel) add_consumers(metrics, index, object, labels);
  if (object.kind == proto::Kind::queue) add_queue_gauges(metrics, index, object, labels);
}

void add_snapshot(Metrics& metrics, const SnapshotIndex& index) {
  add_daemon(metrics, index.snapshot());
  for (const Object& object : index.snapshot().objects) {
    if (object.is_ready) {
      add_object(metrics, index, *index.channel_of(object), &object);
    } else if (!object.is_part && object.kind != proto::Kind::channel) {
      add_object(metrics, index, object, object.kind == proto::Kind::buffer ? nullptr : &object);
    }
  }
}

// A failed command would leave the last file in place, and its values would be served for ever.
template <class Step>
void try_to(const Step& step) {
  try {
    step();
  } catch (const DaemonLost&) {
    // Expected: a daemon leaves when it is idle, and cron would mail a complaint each time.
  } catch (const std::exception& error) {
    std::cerr << "cuevctl: " << error.what() << '\n';
  }
}

// Prometheus has the escapes of `quote` but for "\xNN", which therefore stays in the value as text.
std::string label_value(const std::string& text) {
  const std::string quoted = support::quote(text);
  std::string value;
  for (std::size_t i = 0; i < quoted.size(); ++i) {
    value += quoted[i];
    if (quoted[i] == '\\') value += quoted[i + 1] == 'x' ? '\\' : quoted[++i];
  }
  return value;
}

void print_family(const Json& family) {
  const std::string name = family["name"];
  std::cout << "# HELP " << name << ' ' << cell(family["help"]) << "\n# TYPE " << name << ' '
            << cell(family["type"]) << '\n';
  for (const Json& sample : family["samples"]) {
    std::cout << name;
    char before = '{';
    for (const auto& label : sample["labels"].items())
      std::cout << std::exchange(before, ',') << label.key() << '=' << label_value(label.value());
    std::cout << "} " << sample["value"] << '\n';
  }
}

}  // namespace

void metrics(const Options& options) {
  std::vector<std::string> sockets;
  try_to([&] { sockets = find_sockets(options); });

  Metrics all;
  const auto add_up = [&](const std::string& socket, bool up) {
    all.socket = socket;
    all.add("up", "Whether a daemon answered.", {}, up ? 1 : 0);
  };
  // This one always has a series, so that an alert on it does not depend on which other daemons run.
  const std::string own = proto::socket_path(options.socket);
  if (std::ranges::count(sockets, own) == 0) add_up(own, false);
  for (const std::string& socket : sockets) {
    std::optional<SnapshotIndex> index;
    try_to([&] { index.emplace(DaemonSnapshot{socket, snapshot(options, socket)}); });
    add_up(socket, index.has_value());
    if (index) add_snapshot(all, *index);
  }
  const Json families = all.take();
  if (options.json) return print({{"metrics", families}});
  for (const Json& family : families) print_family(family);
}

}  // namespace cuev::ctl
