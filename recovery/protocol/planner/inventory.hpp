#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// Who holds which ranges of the job's state, and what must move to fill a new view.
class Inventory {
 public:
  /// `reports` are those of `view`'s participants, in its order; null for one that is gone. Only
  /// what is good at `position` counts.
  Inventory(const View& view, std::span<const Report* const> reports, Position position,
            int replicas);

  /// What has no copy left, for people to read. Empty if the state is whole.
  std::string lost() const;

  /// Moves only what a rank lacks, and spreads each range over its holders. Needs whole state, and
  /// a report from every rank.
  std::vector<Transfer> transfers();

 private:
  struct Source {
    Range range;
    int member = 0;
    std::uint32_t state = 0;
  };

  /// Sources with the same range: `count` of them from `first` on.
  struct Span {
    Range range;
    std::uint64_t reach = 0;  ///< The furthest end of this and all earlier spans.
    std::uint32_t first = 0;
    std::uint32_t count = 0;
    std::uint32_t turn = 0;
  };

  struct Array {
    const StateDeclaration* declaration = nullptr;
    bool required = false;
    std::vector<Source> sources;
    std::vector<Span> spans;
    double density = 0;  ///< Spans for each element.

    void index();
    Span* furthest_from(std::uint64_t element);
  };

  /// Which of a group's shards one rank holds.
  struct Share {
    int shards = 0;
    std::vector<Rank> owners;
  };

  Array& array_of(const Report& report, std::uint32_t state, int stable_id);
  void find_shards(Rank rank, const StateDeclaration& state, std::vector<Range>& shards);
  const Share& share_of(Rank rank, const std::string& group_name);
  void fetch(Rank rank, std::uint32_t state, int stable_id, Range wanted);
  void inherit(Rank rank, std::uint32_t state);
  void fetch_missing(Rank rank, std::uint32_t state, int stable_id, Range missing);

  const View& view_;
  const Mesh mesh_;
  std::span<const Report* const> reports_;
  Position position_;
  int replicas_;
  std::map<std::string, Array> arrays_;
  std::map<ModelCoords, std::vector<Array*>> by_place_;
  decltype(by_place_)::iterator recent_ = by_place_.end();
  std::map<std::string, std::vector<Share>> shares_;  ///< By group name and rank.
  std::vector<ModelCoords>
      unheard_;  ///< Places in which nobody is left to say what state there was.
  std::vector<Transfer> transfers_;
};

}  // namespace regroup::protocol
