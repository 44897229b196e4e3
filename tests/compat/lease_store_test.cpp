// `check` runs this beside the contents of v1/lease_store.tar.gz: the checkpoint folder of a job
// whose coordinator died in term 1, in generation 3.

#include <gtest/gtest.h>

#include "recovery/control/folder_lease_store.hpp"
#include "src/base/user_key.hpp"

namespace regroup {
namespace {

TEST(StoredLease, ASuccessorGoesOnFromIt) {
  FolderLeaseStore store("saved", "node0:29500");
  protocol::EpochRecord epoch{1, 3, {MemberId{1}, MemberId{4}}, {MemberId{2}}};
  const LeaseStore::Record record = store.record().value();
  EXPECT_EQ(record.epoch, epoch);
  EXPECT_EQ(record.lineage, 1'798'906'669'841'946'100);
  EXPECT_FALSE(record.is_over);

  const LeaseStore::Leadership leader = store.leadership().value();
  EXPECT_EQ(leader.endpoint, "node1:40001");
  EXPECT_TRUE(leader.is_open_to_us);

  store.vacate(leader);
  ++epoch.term;
  EXPECT_EQ(store.campaign(record, "node2:40002"), epoch);
}

TEST(StoredLease, ItsKeyIsKept) {
  EXPECT_EQ(folder_key("saved"), "75604e4173bc7cf510517b1f80274871");
}

}  // namespace
}  // namespace regroup
