#include "bench/rows.hpp"

#include <future>

#include "bench/channel_rate.hpp"
#include "bench/daemon_costs.hpp"
#include "bench/event_loops.hpp"
#include "bench/local_costs.hpp"
#include "bench/observation.hpp"
#include "bench/oversubscription.hpp"
#include "bench/python_scripts.hpp"
#include "bench/round_trips.hpp"
#include "bench/waits.hpp"
#include "support/format.hpp"

namespace cuev::bench {
namespace {

Goal faster(double times) { return {Goal::Type::times_faster, times}; }
Goal within(double times) { return {Goal::Type::within_times, times}; }
Goal at_most(double figure) { return {Goal::Type::at_most, figure}; }

template <class... Call>
auto once(Call... call) {
  return std::async(std::launch::deferred, call...).share();
}

Comparison single(double figure) { return {{figure, figure}, {}}; }

const char* name_of(Method method) {
  switch (method) {
    case Method::counter:
      return "counter";
    case Method::spinning_counter:
      return "spinning-counter";
    case Method::counter_in_c:
      return "c";
    case Method::counter_in_rust:
      return "rust";
    case Method::ipc:
      return "ipc";
    case Method::event_and_pipe:
      return "event+pipe";
    case Method::stream_write:
      return "bare-write";
    case Method::event_and_write:
      return "event+write";
    case Method::pipe:
      return "pipe";
    case Method::pipe_on_one_core:
      return "one-core-pipe";
    case Method::spin_on_two_words:
      return "two-word-spin";
    default:
      return "bare-spin";
  }
}

struct Match {
  Method ours;
  Method theirs;
  Goal goal = {};
};

void add_round_trips(std::vector<Row>& rows, const std::string& name, Work work, bool stream_waits,
                     const std::vector<Match>& matches) {
  Scenario scenario{work, stream_waits, {}};
  for (const Match& match : matches) {
    for (const Method method : {match.ours, match.theirs}) {
      if (std::count(scenario.methods.begin(), scenario.methods.end(), method) == 0)
        scenario.methods.push_back(method);
    }
  }
  const auto results = once(measure_round_trips, scenario);
  for (const Match& match : matches) {
    rows.push_back({support::format("trip/{}/{}", name, name_of(match.ours)), name_of(match.theirs), "us",
                    match.goal, [=] {
                      return Comparison{results.get().at(match.ours), results.get().at(match.theirs)};
                    }});
  }
}

void add_bindings(std::vector<Row>& rows, const std::string& name, Work work) {
  std::vector<Match> matches{{Method::counter_in_c, Method::counter, within(1.05)}};
  if (has_rust()) matches.push_back({Method::counter_in_rust, Method::counter, within(1.05)});
  add_round_trips(rows, "languages/" + name, work, false, matches);
}

}  // namespace

bool Goal::met_by(const Comparison& result) const {
  if (type == Type::times_faster) return result.baseline.p50 >= figure * result.cuev.p50;
  if (type == Type::within_times) return result.cuev.p50 <= figure * result.baseline.p50;
  return result.cuev.p99 <= figure;
}

std::string Goal::text() const {
  if (type == Type::times_faster) return support::format("{:g}x faster", figure);
  return type == Type::within_times ? support::format("within {:g}x", figure)
                                    : support::format("at most {:g}", figure);
}

std::vector<Row> host_rows() {
  std::vector<Row> rows;
  add_round_trips(rows, "host-only", Work::host_only, false,
                  {{Method::counter, Method::pipe, faster(8)},
                   {Method::counter, Method::pipe_on_one_core, faster(8)},
                   {Method::counter, Method::spin, within(2)},
                   {Method::counter, Method::spin_on_two_words}});
  add_bindings(rows, "host-only", Work::host_only);
  const auto crowding = once(measure_crowding);
  rows.insert(
      rows.end(),
      {{"channel/64-bytes", "unix-socket", "ns", faster(5), measure_channel_rate},
       {"query/counter", "atomic-load", "ns", {}, [] { return measure_query(false); }},
       {"kill-until-told/host", "", "ms", at_most(100), [] { return measure_kill(false); }},
       {"create-open-close/60000", "100-alive", "us", within(1.5), [=] { return crowding.get().cycle; }},
       {"longest-pause/look-at-60000", "nobody-looking", "ms", {}, measure_pause_for_a_look},
       {"daemon/resident/100", "", "MiB", at_most(40), [=] { return single(crowding.get().few_resident); }},
       {"daemon/resident/60000", "", "MiB", at_most(40),
        [=] { return single(crowding.get().many_resident); }}});
  const auto crowded = once(measure_oversubscription);
  rows.insert(rows.end(), {{"open/1000-clients", "idle-daemon", "us", within(2), measure_open_under_load},
                           {"8-pairs-on-2-cores/sleep", "pipes", "us", faster(1),
                            [=] {
                              return Comparison{crowded.get().sleeping, crowded.get().pipes};
                            }},
                           {"8-pairs-on-2-cores/spin", "pipes", "us", faster(1), [=] {
                              return Comparison{crowded.get().spinning, crowded.get().pipes};
                            }}});
  rows.insert(
      rows.end(),
      {{"loop/wake-up", "pipe", "us", within(3), [] { return measure_wake_up(0, false); }},
       {"loop/wake-up/one-core", "pipe", "us", within(3), [] { return measure_wake_up(0, true); }},
       {"loop/wake-up/1000-pending", "pipe", "us", within(3), [] { return measure_wake_up(1000, false); }},
       {"loop/1000-waits/cpu", "", "%", at_most(2), [] { return measure_pending_waits(false); }},
       {"observe/record/watched", "unwatched", "ns", within(1.05), measure_watched_record},
       {"observe/record/traced", "untraced", "ns", {}, measure_traced_record}});
  return rows;
}

std::vector<Row> gpu_rows(bool under_mps) {
  constexpr Method counter = Method::counter;
  constexpr Method raw = Method::event_and_pipe;
  // Raw events gain far more from MPS than counters do.
  const auto goal = [&](Goal time_sliced, Goal with_mps = {}) { return under_mps ? with_mps : time_sliced; };
  const Match ipc{Method::ipc, raw, goal(within(1.05), within(1))};
  std::vector<Row> rows;
  add_round_trips(rows, "idle/host-waits", Work::nothing, false,
                  {{counter, raw, goal(faster(25))},
                   {counter, Method::stream_write, within(1.15)},
                   ipc,
                   {Method::ipc, Method::event_and_write}});
  add_round_trips(rows, "idle/stream-waits", Work::nothing, true, {{counter, raw}, ipc});
  add_round_trips(rows, "upload/host-waits", Work::upload, false, {{counter, raw}, ipc});
  add_round_trips(rows, "upload/stream-waits", Work::upload, true, {{counter, raw, goal(faster(12))}, ipc});
  add_round_trips(rows, "kernel/host-waits", Work::kernel, false, {{counter, raw, within(1.05)}, ipc});
  add_round_trips(rows, "kernel/stream-waits", Work::kernel, true,
                  {{counter, raw, goal(within(1.05), faster(1.8))}, ipc});
  add_bindings(rows, "idle", Work::nothing);

  const auto wait = once(measure_long_wait);
  const auto footprint = once(measure_gpu_footprint);
  rows.insert(
      rows.end(),
      {{"wait-500ms/cpu", "event-sync", "%", at_most(2), [=] { return wait.get().cpu_percent; }},
       {"wait-500ms/cpu",
        "bare-naps",
        "%",
        {},
        [=] {
          return Comparison{wait.get().cpu_percent.cuev, wait.get().bare_naps_percent};
        }},
       {"wait-500ms/lateness", "event-sync", "us", at_most(1000), [=] { return wait.get().lateness; }},
       {"query/ipc", "event-query", "ns", {}, [] { return measure_query(true); }},
       {"kill-until-told/gpu", "", "ms", at_most(100), [] { return measure_kill(true); }},
       {"daemon/gpu-memory/counter", "", "MiB", at_most(0), [=] { return single(footprint.get().counter); }},
       {"daemon/gpu-memory/ipc", "", "MiB", at_most(300), [=] { return single(footprint.get().ipc); }}});
  const auto timing = once(measure_timing);
  rows.insert(rows.end(),
              {{"loop/1000-gpu-waits/cpu", "", "%", at_most(2), [] { return measure_pending_waits(true); }},
               {"observe/timing/error", "", "us", at_most(20),
                [=] {
                  return Comparison{timing.get().error, {}};
                }},
               {"observe/timing/record", "no-timing", "us", {}, [=] { return timing.get().record; }}});
  return rows;
}

std::vector<Row> local_rows() {
  const auto costs = once(measure_local_costs);
  return {
      {"local/record", "event-record", "ns", within(1.2), [=] { return costs.get().record; }},
      {"local/record/timing", "event-record", "ns", within(1.2), [=] { return costs.get().timed_record; }},
      {"local/query", "event-query", "ns", within(1.2), [=] { return costs.get().query; }},
      {"local/pool", "create+destroy", "ns", faster(3), [=] { return costs.get().pool; }},
      {"local/pinned/4MiB", "host-alloc+free", "ns", faster(100), [=] { return costs.get().large_pinned; }},
      {"local/pinned/4KiB", "host-alloc+free", "ns", faster(100), [=] { return costs.get().small_pinned; }}};
}

std::vector<Row> python_rows() {
  const auto trips = once([] { return measure_in_python("python_trips.py", 300); });
  const auto row = [=](const std::string& name, Goal goal) {
    return Row{"python/" + name, "torch+pipe", "us", goal, [=] {
                 return trips.get().empty() ? Comparison{}
                                            : Comparison{trips.get().at(name), trips.get().at("torch+pipe")};
               }};
  };
  return {row("counter", faster(15)),
          row("counter-current-stream", faster(15)),
          row("ipc", within(1)),
          {"python/kill-until-raised", "", "ms", at_most(100), [] {
             return Comparison{measure_in_python("python_kill.py", 10)["kill"], {}};
           }}};
}

}  // namespace cuev::bench
