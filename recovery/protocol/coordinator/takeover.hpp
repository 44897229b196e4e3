#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// What an arbiter outside the job holds: the latest generation that may have begun.
struct EpochRecord {
  Term term = 0;
  Generation generation = 0;
  std::vector<MemberId> ranks;  ///< Empty in generation 0.
  std::vector<MemberId> donors;

  static EpochRecord of(const View& view);
  bool lists(MemberId member) const;
  bool operator==(const EpochRecord&) const = default;
};

/// A successor's roll call, before which it decides nothing.
///
/// It adopts the latest decision that anyone has accepted, and calls the roll of that one's view.
/// With no arbiter, every participant must answer or be known dead. If any is dead, one that
/// answers must also vouch for the view: otherwise all who answer may have been evicted long ago,
/// and the only ones who could say so are the dead. With an arbiter, the silent are left behind
/// after a heartbeat timeout. If they are most of the job, or hold a last copy, that is more likely
/// an outage or the wrong side of a partition, and it waits as long as a coordinator would.
class Takeover {
 public:
  Takeover(const Policy& policy, Decision last, std::optional<EpochRecord> epoch, Time now,
           Duration patience);

  /// False if the arbiter shows that the member has been excluded.
  bool arrive(Rejoin rejoin, Time now);
  void lose(MemberId member);
  /// Its host has refused a call. It is probably dead, but a firewall would say the same.
  void note_refusal(MemberId member);
  void adopt(Decision decision);

  /// A member to ask for its later decision. Each is given once.
  std::optional<MemberId> next_to_ask();

  enum class Verdict : std::uint8_t {
    open,
    short_handed,  ///< Still open, but another side might do better.
    won,
    outrun,  ///< A later generation may be running, and none of its ranks is here.
  };
  Verdict verdict(Time now) const;

  const Decision& last() const noexcept { return last_; }
  const std::map<MemberId, Rejoin>& present() const noexcept { return present_; }
  /// Participants that have not answered and are not known dead, and their doors.
  const std::map<MemberId, std::string>& missing() const noexcept { return missing_; }

 private:
  void call_roll();
  bool has_valid_lease() const;
  Time gives_up_at() const;

  Policy policy_;
  Decision last_;
  std::optional<EpochRecord> epoch_record_;
  std::set<MemberId> listed_;
  Time deadline_;
  Time patient_until_;
  std::set<MemberId> refusing_;  ///< Of the missing.
  bool trusts_refusals_ = true;
  std::map<MemberId, Rejoin> present_;
  std::map<MemberId, std::string> missing_;
  std::set<MemberId> dead_;
  std::set<MemberId> ahead_;  ///< Present, with a later decision than `last_`.
  std::optional<MemberId> asked_;
};

}  // namespace regroup::protocol
