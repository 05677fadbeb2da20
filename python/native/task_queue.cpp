// A loader's tasks: which worker gets the next one, and whose answer comes next. No signal handler runs
// within a call, so each is one step however the loader is interrupted.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>

#include "python/native/bindings.hpp"
#include "python/native/task_socket.hpp"
#include "python/native/thread_safe_ref.hpp"
#include "support/format.hpp"

namespace cuev::python {
namespace {

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// One batch that a worker has been asked for.
struct Task {
  std::int64_t number = 0;
  std::size_t worker = 0;
  bool answered = false;
  ThreadSafeRef step;
  ThreadSafeRef batch;
  // The key and the step that take its place, from when they are made until they are a task.
  ThreadSafeRef drawn;
  ThreadSafeRef successor;
};

// Dropping a task may run Python code, and so another thread. It is therefore always a call's last step.
using TaskPtr = std::shared_ptr<Task>;

class TaskQueue {
 public:
  TaskQueue(std::size_t workers, std::size_t most_tasks, bool in_order)
      : workers_(workers), most_tasks_(most_tasks), in_order_(in_order) {}

  void connect(std::size_t worker, std::shared_ptr<TaskSocket> socket) {
    workers_.at(worker).socket = std::move(socket);
  }

  [[nodiscard]] std::size_t size() const { return tasks_.size(); }
  [[nodiscard]] bool is_exhausted(std::size_t worker) const { return workers_.at(worker).is_exhausted; }

  void clear() {
    for (Worker& worker : workers_) worker.is_exhausted = false;
    latest_worker = -1;
    const auto dropped = std::exchange(tasks_, {});
    advance();
  }

  // Round robin, as in PyTorch. Out of order, it passes over workers that have their share.
  [[nodiscard]] std::optional<std::size_t> next_worker() const {
    for (std::size_t tried = 0; tried < workers_.size(); ++tried) {
      const std::size_t worker = (static_cast<std::size_t>(latest_worker + 1) + tried) % workers_.size();
      if (!is_exhausted(worker) && (in_order_ || has_room(worker))) return worker;
    }
    return std::nullopt;
  }

  void add(std::size_t worker, const nb::bytes& key, nb::handle step) {
    TaskSocket& socket = *workers_.at(worker).socket;
    auto task = std::make_shared<Task>();
    task->step.reset(step);
    task->drawn.reset(nb::list());
    task->number = ++latest_number_;
    task->worker = worker;
    tasks_.push_back(std::move(task));
    latest_worker = static_cast<std::ptrdiff_t>(worker);
    has_successor_ = true;
    socket.send(latest_number_, view_of(key));
  }

  // Starts the next epoch of persistent workers. Returns the number that their answers will have.
  std::int64_t send_to_all(const nb::bytes& payload) {
    ++latest_number_;
    for (const Worker& worker : workers_) worker.socket->send(-latest_number_, view_of(payload));
    return latest_number_;
  }

  // The one whose batch comes next, if it has its answer.
  [[nodiscard]] TaskPtr upcoming() const {
    const auto end = in_order_ && !tasks_.empty() ? tasks_.begin() + 1 : tasks_.end();
    const auto found = std::find_if(tasks_.begin(), end, [](const TaskPtr& task) { return task->answered; });
    return found != end ? *found : nullptr;
  }

  // Takes that one out, and gives it again until `advance`.
  TaskPtr current() {
    if (current_) return current_;
    current_ = upcoming();
    if (current_) {
      tasks_.erase(std::ranges::find(tasks_, current_));
      has_successor_ = false;
    }
    return current_;
  }

  [[nodiscard]] bool has_current() const { return current_ != nullptr; }
  [[nodiscard]] bool wants_successor() const { return !has_successor_ && tasks_.size() < most_tasks_; }
  void advance() { const TaskPtr dropped = std::exchange(current_, nullptr); }

  // The workers whose next answer could be the next batch, starting with the one that has the oldest task.
  [[nodiscard]] std::vector<std::size_t> awaited() const {
    std::vector<std::size_t> workers;
    for (const TaskPtr& task : tasks_) {
      if (std::ranges::find(workers, task->worker) == workers.end()) workers.push_back(task->worker);
      if (in_order_) break;
    }
    return workers;
  }

  [[nodiscard]] TaskPtr unanswered(std::int64_t number) const {
    const auto found = std::ranges::lower_bound(tasks_, number, {}, &Task::number);
    return found != tasks_.end() && (*found)->number == number && !(*found)->answered ? *found : nullptr;
  }

  [[nodiscard]] std::vector<TaskPtr> tasks_of(std::size_t worker) const {
    std::vector<TaskPtr> found;
    std::ranges::copy_if(tasks_, std::back_inserter(found), is_for(worker));
    return found;
  }

  // Its iterable dataset has run out, so its other tasks will get no batch.
  void mark_exhausted(std::size_t worker) {
    workers_.at(worker).is_exhausted = true;
    const auto dropped = tasks_of(worker);
    std::erase_if(tasks_, is_for(worker));
  }

  std::ptrdiff_t latest_worker = -1;

 private:
  struct Worker {
    std::shared_ptr<TaskSocket> socket = std::make_shared<TaskSocket>(-1);
    bool is_exhausted = false;
  };

  static std::function<bool(const TaskPtr&)> is_for(std::size_t worker) {
    return [worker](const TaskPtr& task) { return task->worker == worker; };
  }

  [[nodiscard]] bool has_room(std::size_t worker) const {
    const auto active =
        std::max<std::ptrdiff_t>(std::ranges::count(workers_, false, &Worker::is_exhausted), 1);
    return std::ranges::count(tasks_, worker, &Task::worker) <
           static_cast<std::ptrdiff_t>(most_tasks_) / active;
  }

  std::vector<Worker> workers_;
  std::size_t most_tasks_;  // but for those that a loaded state had pending
  bool in_order_;
  std::deque<TaskPtr> tasks_;  // by number
  TaskPtr current_;
  bool has_successor_ = false;
  std::int64_t latest_number_ = 0;
};

void bind_reference(nb::class_<Task>& task, const char* name, ThreadSafeRef Task::*member) {
  task.def_prop_rw(
      name, [member](const Task& self) { return (self.*member).get(); },
      [member](Task& self, nb::handle value) { (self.*member).reset(value); },
      nb::for_setter("value"_a.none()),
      nb::for_getter(nb::sig(support::format("def {}(self) -> typing.Any", name).c_str())));
}

}  // namespace

void bind_task_queue(nb::module_& module) {
  nb::class_<TaskSocket>(module, "TaskSocket")
      .def(nb::init<int>(), "fd"_a)
      .def(
          "send",
          [](TaskSocket& self, std::int64_t number, const nb::bytes& key) {
            self.send(number, view_of(key));
          },
          "number"_a, "key"_a)
      .def("flush", &TaskSocket::flush)
      .def("close", &TaskSocket::close);

  nb::class_<Task> task(module, "Task");
  task.def_ro("number", &Task::number).def_ro("worker", &Task::worker).def_rw("answered", &Task::answered);
  bind_reference(task, "step", &Task::step);
  bind_reference(task, "batch", &Task::batch);
  bind_reference(task, "drawn", &Task::drawn);
  bind_reference(task, "successor", &Task::successor);

  const auto or_none = [](TaskPtr found) { return found ? std::optional(std::move(found)) : std::nullopt; };
  nb::class_<TaskQueue>(module, "TaskQueue")
      .def(nb::init<std::size_t, std::size_t, bool>(), "workers"_a, "most_tasks"_a, "in_order"_a)
      .def_rw("latest_worker", &TaskQueue::latest_worker)
      .def("__len__", &TaskQueue::size)
      .def("connect", &TaskQueue::connect)
      .def("clear", &TaskQueue::clear)
      .def("next_worker", &TaskQueue::next_worker)
      .def("add", &TaskQueue::add)
      .def("send_to_all", &TaskQueue::send_to_all)
      .def("upcoming", [=](const TaskQueue& self) { return or_none(self.upcoming()); })
      .def("current", [=](TaskQueue& self) { return or_none(self.current()); })
      .def("has_current", &TaskQueue::has_current)
      .def("wants_successor", &TaskQueue::wants_successor)
      .def("advance", &TaskQueue::advance)
      .def("awaited", &TaskQueue::awaited)
      .def("unanswered",
           [=](const TaskQueue& self, std::int64_t number) { return or_none(self.unanswered(number)); })
      .def("tasks_of", &TaskQueue::tasks_of)
      .def("is_exhausted", &TaskQueue::is_exhausted)
      .def("mark_exhausted", &TaskQueue::mark_exhausted);
}

}  // namespace cuev::python
