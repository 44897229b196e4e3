#pragma once

#include "control/arbiter.hpp"
#include "control/etcd.hpp"

namespace regroup {

/// A job's two keys in etcd, under /regroup/JOB/. `office` lives on a lease. A job's lineage is the
/// revision in which its `charter` was created.
class EtcdArbiter final : public Arbiter {
 public:
  /// Throws UsageError for options that it cannot use.
  explicit EtcdArbiter(const Options& options);

  const char* name() const override { return "etcd"; }
  std::optional<Office> office() override;
  std::optional<Record> record() override;
  std::optional<protocol::Charter> campaign(const std::optional<Record>& last,
                                            const std::string& door) override;
  void vacate(const Office& office) override { etcd_.revoke(office.lease); }
  Lineage own_lineage() const override { return own_.lineage; }
  bool renew() override;
  bool amend(const protocol::Charter& charter) override;
  bool stand_aside() override;
  void resign(bool job_is_over) override;

  /// For what a job that was killed has left.
  void erase(const Record& record);

 private:
  std::optional<Record> own_record();
  Etcd::Lease grant();
  void revoke_stray_lease();

  const EtcdUrl url_;
  const std::string office_key_ = "/regroup/" + url_.job + "/office";
  const std::string charter_key_ = "/regroup/" + url_.job + "/charter";
  const Duration lease_time_;
  Etcd etcd_;
  Office own_;
  /// It may hold the office in etcd, by a write whose answer never came.
  std::optional<Etcd::Lease> stray_lease_;
};

}  // namespace regroup
