// The named barriers of a block, the barrier of a cluster, and setmaxnreg, which also waits.
#include "core/decoder.h"

namespace sim {
namespace {

// One use of a barrier, from its first arrival to its last.
struct Round {
  Clock clock;
  std::vector<const Warp*> arrived;
  u32 threads = 0;  // zero for all that have not ended
  u32 yes = 0, votes = 0;
  int line = 0;
  bool is_over = false;

  void arrive(Warp& warp) {
    if (std::ranges::count(arrived, &warp)) {
      fail("barrier misuse", "arrives again before the others have arrived once");
    }
    arrived.push_back(&warp);
    line = warp.line;
    warp.release(clock);
    warp.has_arrived = true;
  }

  bool has_ended(u32 running_warps) {
    return is_over = is_over || 32 * arrived.size() >= (threads ? threads : 32 * running_warps);
  }
};

using RoundPointer = std::shared_ptr<Round>;

struct Barriers : FamilyState {
  RoundPointer rounds[16];

  void check_finished() const override {
    for (const RoundPointer& round : rounds) {
      if (!round || round->is_over) continue;
      fail("barrier misuse", "the block ends with <line ", round->line, "> unanswered");
    }
  }
};

struct Arrivals : FamilyState {
  RoundPointer in_block, in_cluster;
};

const RoundPointer& current(RoundPointer& round, u32 running_warps) {
  if (!round || round->has_ended(running_warps)) round = std::make_shared<Round>();
  return round;
}

Action named_barrier(Decoder& d) {
  d.take("cta"), d.take("aligned");
  d.instruction.aligned = true;
  const std::string_view mode = d.take_one({"sync", "arrive", "red"});
  const bool waits = mode != "arrive", reduces = mode == "red";
  const std::string_view reduction = reduces ? d.take_one({"or", "and", "popc"}) : "";
  if (reduces) d.type({"pred", "u32"});
  const Reg out = reduces ? d.out() : kSink, id = d.in();
  const Reg count = !reduces && d.has_operand() ? d.in() : kNoRegister;
  const auto voter = reduces ? d.in_predicate() : std::pair(kSink, false);
  return [=](Warp& warp, Lanes lanes) {
    const u32 number = uniform(warp, lanes, id), running = warp.block.running_warps;
    RoundPointer& mine = warp.states.get<Arrivals>().in_block;
    if (!mine) {
      const u32 threads = count == kNoRegister ? 0 : uniform(warp, lanes, count);
      if (number >= 16 || threads % 32) fail("barrier misuse", "a bad number or thread count");
      mine = current(warp.block.states.get<Barriers>().rounds[number], running);
      if (!mine->arrived.empty() && mine->threads != threads) {
        fail("barrier misuse", "its thread count differs from that of <line ", mine->line, ">");
      }
      mine->threads = threads;
      mine->arrive(warp);
      mine->votes += std::popcount(lanes);
      for_lanes(lanes,
                [&](int lane) { mine->yes += (warp[voter.first][lane] & 1) ^ voter.second; });
    }
    if (!mine->has_ended(running) && waits) return warp.wait_for("named barrier", number);
    if (waits) warp.clock.join(mine->clock);
    const u32 yes = mine->yes;
    const u32 result = reduction == "or" ? yes > 0 : reduction == "and" ? yes == mine->votes : yes;
    for_lanes(lanes, [&](int lane) { warp[out][lane] = result; });
    mine = nullptr;
  };
}

struct ClusterBarrier : FamilyState {
  RoundPointer round;
};

u32 running_warps(const Cluster& cluster) {
  u32 count = 0;
  for (const Block& block : cluster.blocks) count += block.running_warps;
  return count;
}

Action cluster_arrive(Decoder& d) {
  d.take_any({"release", "relaxed"}), d.take("aligned");
  d.instruction.aligned = true;
  return [](Warp& warp, Lanes) {
    Cluster& cluster = warp.block.cluster;
    RoundPointer& mine = warp.states.get<Arrivals>().in_cluster;
    if (mine) fail("barrier misuse", "arrives again without having waited");
    mine = current(cluster.states.get<ClusterBarrier>().round, running_warps(cluster));
    mine->arrive(warp);
  };
}

Action cluster_wait(Decoder& d) {
  d.take("acquire"), d.take("aligned");
  d.instruction.aligned = true;
  return [](Warp& warp, Lanes) {
    RoundPointer& mine = warp.states.get<Arrivals>().in_cluster;
    if (!mine) fail("barrier misuse", "waits without having arrived");
    if (!mine->has_ended(running_warps(warp.block.cluster))) {
      return warp.wait_for("the cluster's barrier, whose arrivals are", mine->arrived.size());
    }
    warp.clock.join(mine->clock);
    mine = nullptr;
  };
}

Action mapa(Decoder& d) {
  d.require({"shared::cluster"}), d.type({"u32"});
  const Reg out = d.out(), address = d.in(), rank = d.in();
  return each_lane(out, in_block, rank, address);
}

// For a warp, how many registers it has gained. For a block, how many its warps have given up.
struct RegisterChange : FamilyState {
  int count = 0;
};

Action setmaxnreg(Decoder& d) {
  const bool grows = d.take_one({"inc", "dec"}) == "inc";
  d.require({"sync", "aligned", "u32"});
  d.instruction.aligned = true;
  const int wanted = d.constant();
  return [=](Warp& warp, Lanes) {
    // What ptxas gives a kernel whose launch bounds ask for one block on a multiprocessor.
    const int at_start = std::min(65536 / warp.machine().launch.threads / 8 * 8, 256u);
    int& gained = warp.states.get<RegisterChange>().count;
    int& spare = warp.block.states.get<RegisterChange>().count;
    const int change = wanted - at_start - gained;
    if (grows ? change < 0 : change > 0) fail("barrier misuse", "the warp has ", at_start + gained);
    if (change > spare) return warp.wait_for("spare registers to reach", change);
    gained += change, spare -= change;
  };
}

const Family kBarrier = {
    {"bar", named_barrier},
    {"barrier", named_barrier},
    {"barrier.cluster.arrive", cluster_arrive},
    {"barrier.cluster.wait", cluster_wait},
    {"mapa", mapa},
    {"setmaxnreg", setmaxnreg},
};

}  // namespace
}  // namespace sim
