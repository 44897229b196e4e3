// Turns each member's journal and flight ring into a MemberRecord.

#include <algorithm>

#include "tools/report/launch.hpp"

namespace regroup::report {
namespace {

using namespace trace;
using Kind = Segment::Kind;

/// Fills in one MemberRecord by replaying the member's events in order. One thread.
class MemberRecordBuilder {
 public:
  MemberRecordBuilder(MemberRecord& record, const Clocks& clocks)
      : record_(record), clocks_(clocks) {}

  void make() {
    record_.begin = record_.end = at(record_.journal->preamble.time);
    for (const Stamped& stamped : record_.journal->events) {
      reading_ = stamped.time;
      record_.end = std::max(record_.end, at(reading_));
      std::visit([&](const auto& event) { follow(event); }, stamped.event);
    }
    if (!record_.ending) follow_ring();
    end_phase(record_.end);
  }

 private:
  Seconds at(Duration reading) const { return clocks_.at(*record_.journal, reading); }

  /// Adds a segment that ends at the current event.
  Segment& add(Kind kind, Duration duration, Generation generation) {
    Seconds end = at(reading_);
    const Seconds begin = std::min(at(reading_ - duration), end);
    // A step's commit or discard may be recorded only during the recovery that follows. The segment
    // still ends where the recovery began.
    if (kind != Kind::marked && phase_ && stopped_ > begin) end = std::min(end, stopped_);
    return record_.segments.emplace_back(Segment{kind, begin, end, generation, rank_});
  }

  void follow(const auto& /*other*/) {}

  void follow(const RankAssigned& assigned) {
    generation_ = assigned.generation;
    rank_ = record_.rank_in[generation_] = assigned.rank;
    if (rank_ >= 0 && (record_.ranks.empty() || record_.ranks.back() != rank_)) {
      record_.ranks.push_back(rank_);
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
    if (!record_.ending) record_.ending = ended;
  }

  void end_phase(Seconds time) {
    if (!phase_) return;
    phase_->end = std::max(time, phase_->begin);
    record_.segments.push_back(*std::exchange(phase_, std::nullopt));
  }

  /// The journal of a killed member lacks its last steps. This adds them from the flight ring.
  void follow_ring() {
    const std::optional<Flight> flight = read_flight(*record_.journal);
    if (!flight) return;
    Segment rest{Kind::steps, record_.end, record_.end, generation_, rank_};
    record_.end = std::max(record_.end, at(flight->last_alive));
    if (phase_ || flight->operations.empty()) return;

    std::int64_t known = 0;
    for (const Segment& segment : record_.segments) {
      if (segment.kind == Kind::steps && segment.generation == generation_)
        known = segment.last_step;
    }
    for (const Flight::Operation& operation : flight->operations) {
      const Seconds time = at(operation.ended.value_or(operation.began));
      record_.end = std::max(record_.end, time);
      if (operation.generation != generation_ || operation.step <= known) continue;
      if (operation.step >= flight->step || time < rest.begin) continue;
      if (rest.first_step == 0 && known == 0) rest.begin = at(operation.began);
      if (rest.first_step == 0) rest.first_step = known == 0 ? operation.step : known + 1;
      rest.last_step = operation.step;
      rest.end = time;
    }
    if (rest.first_step > 0) record_.segments.push_back(rest);
  }

  MemberRecord& record_;
  const Clocks& clocks_;
  Duration reading_{};  ///< The current event's time, by the member's own clock.
  Generation generation_ = 0;
  Rank rank_ = -1;
  std::optional<Segment> phase_;
  Seconds stopped_ = 0;  ///< When the member last left its steps for a recovery or standby.
};

}  // namespace

std::vector<MemberRecord> make_member_records(const Launch& launch) {
  std::map<MemberId, MemberRecord> records;
  for (const JournalFile& journal : launch.journals) {
    if (!journal.is_member()) continue;
    MemberRecord& record =
        records[journal.identity.member] = {launch.number, journal.identity, &journal};
    MemberRecordBuilder(record, launch.clocks).make();
  }

  // Members on other hosts may have had a run folder of their own, or none.
  Seconds last_event = 0;
  for (const JournalFile& journal : launch.journals) {
    last_event = std::max(last_event, launch.clocks.at(journal, journal.events.back().time));
  }
  launch.each<Joined>([&](const JournalFile&, Seconds time, const Joined& joined) {
    records.try_emplace(joined.member,
                        MemberRecord{launch.number, joined, nullptr, time, last_event});
  });

  launch.each<Faulted>([&](const JournalFile&, Seconds time, const Faulted& fault) {
    const auto record = records.find(fault.member);
    if (record == records.end() || record->second.journal != nullptr) return;
    for (const Cause loss : {Cause::died, Cause::frozen, Cause::hung}) {
      if (fault.cause == to_string(loss)) record->second.end = time;
    }
  });

  std::vector<MemberRecord> list;
  for (auto& [member, record] : records) list.push_back(std::move(record));
  return list;
}

}  // namespace regroup::report
