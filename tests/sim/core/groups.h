// A warp's asynchronous operations of one kind, committed in groups and awaited in order.
#pragma once

#include <utility>

#include "core/machine.h"

namespace sim {

class Groups : public FamilyState {
 public:
  // The event that ends an operation which `lanes` start now.
  Event join(Warp& warp, Lanes lanes) {
    if (!issuers_) agent_ = warp.block.cluster.new_agent();
    issuers_ |= lanes;
    unawaited_ = {committed_ + 1, warp.line};
    return {agent_, committed_ + 1};
  }

  // A wait for its group finishes the task, unless it is `late` and the wait does not ask for that.
  void add(std::shared_ptr<Task> task, bool late = false) {
    (late ? late_tasks_ : tasks_).emplace_back(committed_ + 1, std::move(task));
  }

  void commit(Lanes lanes) {
    check_lanes(lanes);
    ++committed_;
  }

  // Commits a group. Returns a task that finishes it and all before it, and then calls `then` with
  // the knowledge of that.
  std::shared_ptr<Task> when_finished(Warp& warp, Lanes lanes, std::function<void(Clock)> then) {
    Clock known;
    known.see(join(warp, lanes));
    commit(lanes);
    return warp.machine().defer(warp, [known, then, tasks = std::exchange(tasks_, {})] {
      for (const auto& entry : tasks) entry.second->finish();
      then(known);
    });
  }

  void wait(Warp& warp, Lanes lanes, u32 left_running, bool for_late_tasks = true) {
    check_lanes(lanes);
    if (!issuers_ || committed_ <= left_running) return;
    const u32 last = committed_ - left_running;
    finish(tasks_, last);
    if (for_late_tasks) finish(late_tasks_, last);
    warp.clock.see({agent_, last});
    if (unawaited_.group <= last) unawaited_ = {};
  }

 protected:
  void refuse_unawaited(const char* kind) const {
    if (unawaited_.group) fail(kind, "ends without waiting for <line ", unawaited_.line, ">");
  }

 private:
  using Tasks = std::deque<std::pair<u32, std::shared_ptr<Task>>>;

  static void finish(Tasks& tasks, u32 last) {
    for (; !tasks.empty() && tasks.front().first <= last; tasks.pop_front()) {
      tasks.front().second->finish();
    }
  }

  // The hardware counts groups for each thread, and this class for the warp.
  void check_lanes(Lanes lanes) const {
    if (issuers_ & ~lanes) fail("divergence", "a lane that started operations does not take part");
  }

  u32 agent_ = 0, committed_ = 0;
  Lanes issuers_ = 0;
  struct {
    u32 group = 0;
    int line = 0;
  } unawaited_;
  Tasks tasks_, late_tasks_;
};

// Copies into a block's shared memory, which the next block would get if this one ended first.
class IncomingCopies : public FamilyState {
 public:
  void add(std::shared_ptr<Task> task, int line) {
    std::erase_if(copies_, [](const auto& copy) { return copy.first->is_finished(); });
    copies_.emplace_back(std::move(task), line);
  }

  void check_finished() const override {
    for (const auto& [task, line] : copies_) {
      if (!task->is_finished()) fail("unfinished write", "the block ends before <line ", line, ">");
    }
  }

 private:
  std::vector<std::pair<std::shared_ptr<Task>, int>> copies_;
};

}  // namespace sim
