// `list`, and `top`, which repeats it with rates.
#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>
#include <set>
#include <thread>

#include "support/deadline.hpp"
#include "support/format.hpp"
#include "tools/ctl/output.hpp"
#include "tools/ctl/snapshot_index.hpp"

namespace cuev::ctl {
namespace {

using proto::Kind;
using support::Clock;

constexpr std::size_t kMostPids = 4;

Json process_fields(const Process& process) {
  return {{"pid", process.pid}, {"program", process.program}, {"roles", process.roles}};
}

Json common_fields(const SnapshotIndex& index, const Object& object) {
  Json row{{"name", object.name}, {"kind", name_of(object.kind)}, {"gpu", or_null(object.gpu)},
           {"id", object.id},     {"socket", index.socket()},     {"named", object.named},
           {"keep", object.keep}, {"holders", Json::array()}};
  for (const Opening& opening : index.openings_of(object)) {
    Json& holder = row["holders"].emplace_back(process_fields(index.process_of(opening)));
    if (noun(object.kind) == "event") holder["recorder"] = opening.recorder;
  }
  if (object.kind == Kind::buffer) return row;
  row["waiters"] = Json::array();
  for (const Wait* wait : index.waits_on(object)) {
    Json& waiter = row["waiters"].emplace_back(process_fields(*wait->process));
    waiter["by"] = name_of(wait->by);
    waiter["seconds"] = wait->seconds;
    if (noun(object.kind) == "event") waiter["ticket"] = wait->ticket;
  }
  return row;
}

void add_progress(Json& row, const Object& event) {
  row["kind"] = name_of(event.kind);
  row["issued"] = event.issued;
  row["completed"] = event.completed;
  row["state"] = name_of(event.health);
}

void add_parts(Json& row, const SnapshotIndex& index, const Object& channel) {
  row["mode"] = channel.latest ? "latest" : "queue";
  row["slots"] = channel.slots;
  row["slot_bytes"] = channel.bytes;
  row["producer"] = nullptr;
  row["consumers"] = Json::array();
  for (const Object* part : index.parts_of(channel)) {
    if (!part->gpu.empty()) row["gpu"] = part->gpu;
    if (!part->is_ready) continue;
    add_progress(row, *part);
    for (const Opening& opening : index.openings_of(*part)) {
      if (opening.recorder) row["producer"] = process_fields(index.process_of(opening));
    }
  }
  for (const Consumer& consumer : index.consumers_of(channel)) {
    Json& end = row["consumers"].emplace_back(process_fields(*consumer.process));
    end["id"] = consumer.done->id;
    end["released"] = consumer.done->completed;
    end["holding_up_seconds"] = consumer.holding_up;
  }
}

void add_queue(Json& row, const SnapshotIndex& index, const Object& queue) {
  row["put"] = queue.issued;
  row["taken"] = queue.completed;
  row["items"] = queue.issued - queue.completed;
  row["max_items"] = queue.slots != 0 ? Json(queue.slots) : Json();
  row["host_bytes"] = queue.bytes;
  row["gpu_bytes"] = queue.gpu_bytes;
  row["state"] = name_of(queue.health);
  for (const bool producers : {true, false}) {
    Json& side = row[producers ? "producers" : "consumers"] = Json::array();
    for (const Process* process : index.side_of(queue, producers)) side.push_back(process_fields(*process));
  }
}

// A channel's events are shown only as the channel, and a queue's parts as the queue.
Json listing_of(const std::vector<SnapshotIndex>& indexes) {
  Json listing{{"events", Json::array()},
               {"buffers", Json::array()},
               {"channels", Json::array()},
               {"queues", Json::array()}};
  for (const SnapshotIndex& index : indexes) {
    for (const Object& object : index.snapshot().objects) {
      if (object.kind == Kind::unknown || object.is_part) continue;
      Json& row =
          listing[support::format("{}s", noun(object.kind))].emplace_back(common_fields(index, object));
      if (object.kind == Kind::channel) {
        add_parts(row, index, object);
      } else if (object.kind == Kind::queue) {
        add_queue(row, index, object);
      } else if (object.kind == Kind::buffer) {
        row["bytes"] = object.bytes;
      } else {
        add_progress(row, object);
        row["timing"] = object.timing;
      }
    }
  }
  return listing;
}

std::string pids_cell(const Json& processes) {
  std::set<std::uint32_t> pids;
  for (const Json& process : processes) pids.insert(process["pid"].get<std::uint32_t>());
  std::string text;
  std::size_t shown = 0;
  for (const std::uint32_t pid : pids) {
    if (shown++ == kMostPids) return support::format("{},+{}", text, pids.size() - kMostPids);
    text += support::format("{}{}", text.empty() ? "" : ",", pid);
  }
  return text.empty() ? "-" : text;
}

std::string cell_of(const Json& row, const std::string& key) {
  const Json value = row.value(key, Json());
  if (value.is_array()) return pids_cell(value);
  if (value.is_object()) return cell(value["pid"]);
  constexpr std::size_t enough_of_a_uuid = 12;
  return key == "gpu" ? cell(value).substr(0, enough_of_a_uuid) : cell(value);
}

// In a full queue all consumers go at the rate of the slowest, so the wait is what tells it from the others.
std::string consumers_table(const Json& listing) {
  std::vector<std::vector<std::string>> rows{
      {"CONSUMER OF", "PID", "PROGRAM", "RELEASED", "RATE", "HOLDING UP"}};
  for (const Json& channel : listing["channels"]) {
    for (const Json& consumer : channel["consumers"]) {
      const double seconds = consumer["holding_up_seconds"];
      rows.push_back({cell(channel["name"]), cell(consumer["pid"]), cell(consumer["program"]),
                      cell(consumer["released"]), cell(consumer["rate"]),
                      seconds > 0 ? duration_text(seconds) : "-"});
    }
  }
  return table(rows);
}

// Whoever has a role holds the channel that it comes from.
std::string roles_table(const Json& listing) {
  std::set<std::tuple<std::uint32_t, std::string, std::string>> roles;
  for (const Json& channel : listing["channels"]) {
    for (const Json& holder : channel["holders"]) {
      for (const Json& role : holder["roles"])
        roles.emplace(holder["pid"], cell(holder["program"]), cell(role));
    }
  }
  std::vector<std::vector<std::string>> rows{{"PID", "PROGRAM", "ROLE"}};
  for (const auto& [pid, program, role] : roles) rows.push_back({std::to_string(pid), program, role});
  return table(rows);
}

std::string tables(const Json& listing, bool with_rates, bool with_sockets) {
  const std::vector<std::pair<std::string, std::vector<std::string>>> sections{
      {"event", {"kind", "gpu", "issued", "completed", "rate", "state", "holders", "waiters"}},
      {"channel",
       {"kind", "gpu", "issued", "completed", "rate", "state", "mode", "slots", "producer", "consumers",
        "holders", "waiters"}},
      {"queue",
       {"items", "max_items", "taken", "rate", "state", "host_bytes", "gpu_bytes", "producers", "consumers",
        "holders", "waiters"}},
      {"buffer", {"gpu", "bytes", "holders"}}};
  std::string text;
  const auto add = [&](const std::string& section) {
    if (!section.empty()) text += support::format("{}{}", text.empty() ? "" : "\n", section);
  };
  for (auto [noun, keys] : sections) {
    if (!with_rates) std::erase(keys, "rate");
    if (with_sockets) keys.emplace_back("socket");
    keys.insert(keys.begin(), "name");
    std::vector<std::vector<std::string>> rows{keys};
    rows[0][0] = noun;
    for (std::string& heading : rows[0]) std::ranges::transform(heading, heading.begin(), ::toupper);
    for (const Json& row : listing[noun + 's']) {
      std::ranges::transform(keys, std::back_inserter(rows.emplace_back()),
                             [&](const auto& key) { return cell_of(row, key); });
    }
    add(table(rows));
    if (with_rates && noun == "channel") add(consumers_table(listing));
  }
  add(roles_table(listing));
  return text.empty() ? "There are no events, channels, queues or buffers.\n" : text;
}

// Tickets completed, messages released and items taken a second, since the last frame.
class Rates {
 public:
  void add_to(Json& listing) {
    const auto now = Clock::now();
    const double seconds = support::seconds(now - std::exchange(last_time_, now));
    const auto before = std::exchange(completed_, {});
    const auto rate_of = [&](const Key& key, std::uint64_t completed) {
      completed_[key] = completed;
      const std::uint64_t earlier = before.contains(key) ? std::min(before.at(key), completed) : 0;
      return static_cast<double>(completed - earlier) / seconds;
    };
    for (const auto& [list, count] :
         {std::pair("events", "completed"), {"channels", "completed"}, {"queues", "taken"}}) {
      for (Json& row : listing[list]) {
        row["rate"] = rate_of(Key(row["socket"], row["id"]), row[count]);
        if (!row.contains("slots")) continue;
        for (Json& consumer : row["consumers"])
          consumer["rate"] = rate_of(Key(row["socket"], consumer["id"]), consumer["released"]);
      }
      auto& rows = listing[list].get_ref<Json::array_t&>();
      std::ranges::sort(rows, {}, [](const Json& row) {
        return std::tuple(-row["rate"].get<double>(), row["waiters"].empty(),
                          row["name"].get<std::string_view>());
      });
    }
  }

 private:
  using Key = std::pair<std::string, std::uint64_t>;

  std::map<Key, std::uint64_t> completed_;
  Clock::time_point last_time_;
};

void show_frame(const std::string& text) {
  winsize screen{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) != 0) {
    std::cout << text << '\n';
    return;
  }
  std::size_t end = 0;
  for (int line = 1; end < text.size() && line != screen.ws_row; ++line) end = text.find('\n', end) + 1;
  std::cout << "\x1b[H\x1b[2J" << text.substr(0, end);
}

}  // namespace

void list(const Options& options) {
  const auto indexes = index_snapshots(options);
  const Json listing = listing_of(indexes);
  if (options.json) return print(listing);
  std::cout << tables(listing, false, indexes.size() > 1);
}

void top(const Options& options, double interval, std::uint64_t frames) {
  Rates rates;
  Json first = listing_of(index_snapshots(options));
  rates.add_to(first);
  for (std::uint64_t frame = 0; (frames == 0 || frame < frames) && std::cout.flush(); ++frame) {
    std::this_thread::sleep_for(std::chrono::duration<double>(interval));
    const auto indexes = index_snapshots(options);
    Json listing = listing_of(indexes);
    rates.add_to(listing);
    options.json ? print(listing) : show_frame(tables(listing, true, indexes.size() > 1));
  }
}

}  // namespace cuev::ctl
