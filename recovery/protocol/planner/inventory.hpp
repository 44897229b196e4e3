#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// Works out who holds which ranges of the job's state, and what must be copied to fill a new view.
/// It refers to its arguments, and is used on one thread.
class Inventory {
 public:
  /// `reports` are those of `view`'s participants, in the same order, with null for a member that
  /// is gone. Only state that is current at `position` counts.
  Inventory(const View& view, std::span<const Report* const> reports, Position position,
            int replicas);

  /// Lists the ranges that have no copy left, for people to read. Empty if nothing is lost.
  std::string lost() const;

  /// The transfers that give each rank what it lacks, with each range spread over its holders.
  /// Nothing may be lost, and every rank must have reported.
  std::vector<Transfer> transfers();

 private:
  /// One range that one participant holds.
  struct Source {
    Range range;
    int member = 0;
    std::uint32_t state = 0;
  };

  /// Sources with the same range: `count` of them from `first` on.
  struct Span {
    Range range;
    std::uint64_t furthest_end = 0;  ///< The furthest end of this and all earlier spans.
    std::uint32_t first = 0;
    std::uint32_t count = 0;
    std::uint32_t next_source = 0;  ///< The sources take turns as donors.
  };

  struct Array {
    const StateDeclaration* declaration = nullptr;
    bool required = false;
    std::vector<Source> sources;
    std::vector<Span> spans;
    double density = 0;  ///< The number of spans divided by the number of elements.

    void index();
    /// Of the spans that contain `element`, the one that extends furthest. Null if there is none.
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
  std::map<ModelCoords, std::vector<Array*>> by_coords_;
  decltype(by_coords_)::iterator recent_ = by_coords_.end();
  std::map<std::string, std::vector<Share>> shares_;  ///< By group name and rank.
  /// Model coordinates at which no member is left to say what state there was.
  std::vector<ModelCoords> undeclared_;
  std::vector<Transfer> transfers_;
};

}  // namespace regroup::protocol
