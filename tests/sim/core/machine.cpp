// Decides which warp runs next, and when asynchronous work takes effect.
#include "core/machine.h"

#include <utility>

namespace sim {

void Task::finish() {
  if (!effect_) return;
  try {
    std::exchange(effect_, nullptr)();
  } catch (Fault& fault) {
    fault.message = "the end of what " + origin_ + ": " + fault.message;
    throw;
  }
}

std::shared_ptr<Task> Machine::defer(const Warp& warp, std::function<void()> effect) {
  const std::string origin = text(warp.name(), " started at <line ", warp.line, ">");
  const auto task = std::make_shared<Task>(std::move(effect), origin);
  if (schedule.completion == Completion::kImmediate) {
    task->finish();
  } else {
    tasks_.push_back(task);
  }
  return task;
}

bool Machine::finish_a_task() {
  std::erase_if(tasks_, [](const auto& task) { return task->is_finished(); });
  if (tasks_.empty()) return false;
  tasks_[random_() % tasks_.size()]->finish();
  ++progress_;
  return true;
}

void Machine::admit_clusters() {
  std::erase_if(clusters_, [](const auto& cluster) {
    return std::ranges::none_of(cluster->blocks, &Block::running_warps);
  });
  const u32 blocks = launch.grid[0] * launch.grid[1] * launch.grid[2];
  const u32 room = std::max(schedule.resident_blocks / launch.cluster_size, 1u);
  while (next_block_ < blocks && clusters_.size() < room) {
    Cluster& cluster = *clusters_.emplace_back(new Cluster{*this});
    for (u32 rank = 0; rank < launch.cluster_size; ++rank) {
      Block& block = cluster.blocks.emplace_back(
          cluster, next_block_++, rank, std::vector<u8>(launch.shared_end, kPoison),
          SharedHistory(launch.shared_end, "shared address", schedule.strict_order));
      for (; 32u * block.running_warps < launch.threads; ++block.running_warps) {
        start_warp(*warps_.emplace_back(&block.warps.emplace_back(block, block.running_warps)));
      }
    }
  }
}

Warp* Machine::pick_warp(bool starved) {
  const size_t first = random_() % warps_.size();
  for (size_t i = 0; i < warps_.size(); ++i) {
    Warp* warp = warps_[(first + i) % warps_.size()];
    const bool is_starved = schedule.starved_warps >> warp->index & 1;
    if (is_starved == starved && warp->stuck_at != progress_) return warp;
  }
  return nullptr;
}

void Machine::run_warp(Warp& warp) {
  try {
    const int count = advance(warp, 1 << random_() % 11);
    counts.instructions += count;
    // Arriving at a barrier is progress for others, even if the warp then waits there.
    if (count || std::exchange(warp.has_arrived, false)) {
      ++progress_;
    } else {
      warp.stuck_at = progress_;
    }
    if (warp.alive) return;
    warp.states.check_finished();
    std::erase(warps_, &warp);
    if (--warp.block.running_warps) return;
    warp.block.states.check_finished();
  } catch (Fault& fault) {
    fault.message = text(warp.name(), " at <line ", warp.line, ">: ", fault.message);
    throw;
  }
  admit_clusters();
}

void Machine::report_stall(const char* kind) const {
  std::string report;
  for (const Warp* warp : warps_) {
    for (const Warp::Path& path : warp->paths) {
      report += text("\n", warp->name(), " at <line ", program.instructions[path.next].line, ">");
      if (path.awaits) report += text(" waits for ", path.awaits, " ", path.detail);
    }
  }
  fail(kind, report);
}

Counts Machine::run() {
  for (admit_clusters(); !warps_.empty();) {
    const bool at_random = schedule.completion == Completion::kRandom;
    if (at_random && random_() % 16 == 0) finish_a_task();
    Warp* warp = pick_warp(false);
    if (!warp && at_random && finish_a_task()) continue;
    if (warp || (warp = pick_warp(true))) {
      run_warp(*warp);
    } else if (!finish_a_task()) {
      report_stall("deadlock");
    }
    if (counts.instructions > schedule.most_instructions) report_stall("endless loop");
  }
  while (finish_a_task()) continue;
  return counts;
}

}  // namespace sim
