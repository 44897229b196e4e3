// The record that keeps a second job out of a folder.

#include "src/checkpoint/claim.hpp"

#include <future>
#include <list>

#include "src/checkpoint/record_log.hpp"
#include "tests/unit/checkpoint/fixture.hpp"

namespace regroup::checkpoint {
namespace {

class Claiming : public Checkpoints {
 protected:
  Claim& claim_of(std::int64_t job) {
    return claims_.emplace_back(root, job, [] {});
  }

 private:
  std::list<Claim> claims_;
};

TEST_F(Claiming, AReleasedFolderIsFree) {
  Claim& first = claim_of(1);
  ASSERT_EQ(first.acquire(), std::nullopt);
  EXPECT_EQ(claim_of(1).acquire(), std::nullopt);  // Another member of that job.
  first.release();
  EXPECT_EQ(claim_of(2).acquire(), std::nullopt);
  EXPECT_TRUE(first.is_lost());
}

TEST_F(Claiming, OfJobsThatStartTogetherOneWins) {
  std::vector<std::future<bool>> outcomes;
  for (std::int64_t job = 1; job <= 8; ++job) {
    outcomes.push_back(std::async(std::launch::async, [&claim = claim_of(job)] {
      claim.keep(0, 0);
      return !claim.acquire();
    }));
  }
  EXPECT_EQ(std::ranges::count_if(outcomes, [](auto& outcome) { return outcome.get(); }), 1);
}

TEST_F(Claiming, ARecordThatCannotBeReadLapsesLikeAnyOther) {
  fs::create_directories(root / ".regroup");
  write_file(root / ".regroup/claim-0000000000000000007", "\xff not a record");
  EXPECT_EQ(claim_of(1).acquire(), std::nullopt);
  EXPECT_TRUE(fs::exists(root / ".regroup/claim-0000000000000000008"));
}

TEST_F(Claiming, OldRecordsAreRemoved) {
  for (std::int64_t job = 1; job <= 30; ++job) {
    Claim claim(root, job, [] {});
    ASSERT_EQ(claim.acquire(), std::nullopt);
    claim.release();
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(root / ".regroup"), {}), 8);
}

TEST_F(Claiming, ANumberCannotBeUsedAgainOnceItsRecordIsGone) {
  fs::create_directories(root / ".regroup");
  const RecordLog log(root, "test");
  for (std::uint64_t last = 0; last < 20; ++last) ASSERT_TRUE(log.append(last, "ours"));
  // A writer that died before it had removed the old records would leave this one behind.
  write_file(root / ".regroup/test-0000000000000000003", "ours");
  for (std::uint64_t last = 0; last < 20; ++last) EXPECT_FALSE(log.append(last, "late")) << last;
  EXPECT_EQ(log.latest().number, 20U);
  EXPECT_EQ(log.latest().text, "ours");
}

}  // namespace
}  // namespace regroup::checkpoint
