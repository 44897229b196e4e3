#include <algorithm>

#include "tools/report/launch.hpp"

namespace regroup::report {
namespace {

using namespace trace;
using Kind = Segment::Kind;

/// Follows one member's events, in order.
class LaneMaker {
 public:
  LaneMaker(Lane& lane, const Clocks& clocks) : lane_(lane), clocks_(clocks) {}

  void make() {
    lane_.begin = lane_.end = at(lane_.source->preamble.time);
    for (const Stamped& stamped : lane_.source->events) {
      reading_ = stamped.time;
      lane_.end = std::max(lane_.end, at(reading_));
      std::visit([&](const auto& event) { follow(event); }, stamped.event);
    }
    if (!lane_.ending) follow_ring();
    end_phase(lane_.end);
  }

 private:
  Seconds at(Duration reading) const { return clocks_.at(*lane_.source, reading); }

  /// Of something that has just ended.
  Segment& add(Kind kind, Duration duration, Generation generation) {
    Seconds end = at(reading_);
    const Seconds begin = std::min(at(reading_ - duration), end);
    // The fate of a step is known only part of the way through a recovery.
    if (kind != Kind::marked && phase_ && stopped_ > begin) end = std::min(end, stopped_);
    return lane_.segments.emplace_back(Segment{kind, begin, end, generation, rank_});
  }

  void follow(const auto& /*other*/) {}

  void follow(const RankAssigned& seated) {
    generation_ = seated.generation;
    rank_ = seated.rank;
    if (rank_ >= 0 && (lane_.ranks.empty() || lane_.ranks.back() != rank_)) {
      lane_.ranks.push_back(rank_);
    }
  }

  void follow(const Steps& steps) {
    if (steps.count <= 0) return;
    Segment& segment = add(Kind::steps, steps.duration, steps.generation);
    segment.first_step = steps.last - steps.count + 1;
    segment.last_step = steps.last;
  }

  void follow(const Discarded& discarded) {
    Segment& segment = add(Kind::discarded, discarded.duration, discarded.generation);
    segment.first_step = segment.last_step = discarded.step;
  }

  void follow(const Marked& marked) {
    add(Kind::marked, marked.duration, generation_).name = marked.name;
  }

  void follow(const Entered& entered) {
    if (!phase_) stopped_ = at(reading_);
    end_phase(at(reading_));
    phase_ = {entered.phase == Phase::standby ? Kind::standby : Kind::recovery,
              at(reading_),
              0,
              generation_,
              rank_,
              std::string(to_string(entered.phase))};
  }

  void follow(const Recovered& /*recovered*/) { end_phase(at(reading_)); }

  void follow(const Ended& ended) {
    end_phase(at(reading_));
    if (!lane_.ending) lane_.ending = ended;
  }

  void end_phase(Seconds time) {
    if (!phase_) return;
    phase_->end = std::max(time, phase_->begin);
    lane_.segments.push_back(*std::exchange(phase_, std::nullopt));
  }

  /// The journal of a member that was killed lacks its last steps, which its ring has seen.
  void follow_ring() {
    const std::optional<Flight> flight = read_flight(*lane_.source);
    if (!flight) return;
    Segment rest{Kind::steps, lane_.end, lane_.end, generation_, rank_};
    lane_.end = std::max(lane_.end, at(flight->last_alive));
    if (phase_ || flight->operations.empty()) return;

    std::int64_t known = 0;
    for (const Segment& segment : lane_.segments) {
      if (segment.kind == Kind::steps && segment.generation == generation_)
        known = segment.last_step;
    }
    for (const Flight::Operation& operation : flight->operations) {
      const Seconds time = at(operation.ended.value_or(operation.began));
      lane_.end = std::max(lane_.end, time);
      if (operation.generation != generation_ || operation.step <= known) continue;
      if (operation.step >= flight->step || time < rest.begin) continue;
      if (rest.first_step == 0 && known == 0) rest.begin = at(operation.began);
      if (rest.first_step == 0) rest.first_step = known == 0 ? operation.step : known + 1;
      rest.last_step = operation.step;
      rest.end = time;
    }
    if (rest.first_step > 0) lane_.segments.push_back(rest);
  }

  Lane& lane_;
  const Clocks& clocks_;
  Duration reading_{};  ///< Of the event at hand.
  Generation generation_ = 0;
  Rank rank_ = -1;
  std::optional<Segment> phase_;
  Seconds stopped_ = 0;  ///< When it last left its steps for a phase.
};

}  // namespace

std::vector<Lane> make_lanes(const Launch& launch) {
  std::map<MemberId, Lane> lanes;
  for (const Source& source : launch.sources) {
    if (!source.is_member()) continue;
    Lane& lane = lanes[source.identity.member] = {launch.number, source.identity, &source};
    LaneMaker(lane, launch.clocks).make();
  }

  // Members on other hosts may have had a run folder of their own, or none.
  Seconds last_heard = 0;
  for (const Source& source : launch.sources) {
    last_heard = std::max(last_heard, launch.clocks.at(source, source.events.back().time));
  }
  launch.each<Joined>([&](const Source&, Seconds time, const Joined& joined) {
    lanes.try_emplace(joined.member, Lane{launch.number, joined, nullptr, time, last_heard});
  });

  launch.each<Faulted>([&](const Source&, Seconds time, const Faulted& fault) {
    const auto lane = lanes.find(fault.member);
    if (lane == lanes.end() || lane->second.source != nullptr) return;
    for (const Cause loss : {Cause::died, Cause::frozen, Cause::hung}) {
      if (fault.cause == to_string(loss)) lane->second.end = time;
    }
  });

  std::vector<Lane> list;
  list.reserve(lanes.size());
  for (auto& [member, lane] : lanes) list.push_back(std::move(lane));
  return list;
}

const Lane* Launch::lane_of(MemberId member) const {
  const auto found =
      std::ranges::lower_bound(lanes, member, {}, [](const Lane& l) { return l.identity.member; });
  return found != lanes.end() && found->identity.member == member ? &*found : nullptr;
}

}  // namespace regroup::report
