#include "control/etcd_arbiter.hpp"

#include <fmt/core.h>

#include <sstream>

#include "control/wire.hpp"

namespace regroup {
namespace {

std::string to_text(const Arbiter::Office& office) {
  return fmt::format("{} {} {}", office.door, office.term, office.lineage);
}

}  // namespace

EtcdArbiter::EtcdArbiter(const Options& options)
    : url_(parse_etcd_url(options.rendezvous)),
      lease_time_(protocol::Policy::of(options).lease_time()),
      etcd_(url_.endpoints, options) {}

std::optional<Arbiter::Office> EtcdArbiter::office() {
  revoke_stray_lease();
  const std::optional<Etcd::Entry> entry = etcd_.get(office_key_);
  if (!entry) return std::nullopt;
  Office office{.lease = entry->lease};
  std::istringstream words(entry->value);
  if (!(words >> office.door >> office.term >> office.lineage)) {
    throw wire::Malformed(office_key_ + " in etcd is not Regroup's");
  }
  wire::check_door(office.door);
  // A founder cannot know the revision beforehand, but creates both keys in it.
  if (office.lineage == 0) office.lineage = entry->created;
  return office;
}

std::optional<Arbiter::Record> EtcdArbiter::record() {
  const std::optional<Etcd::Entry> entry = etcd_.get(charter_key_);
  if (!entry) return std::nullopt;
  return Record{wire::decode_charter(entry->value), entry->created, entry->modified};
}

std::optional<protocol::Charter> EtcdArbiter::campaign(const std::optional<Record>& last,
                                                       const std::string& door) {
  Record next = last.value_or(Record{});
  Office office{door, ++next.charter.term, next.lineage, grant()};
  const std::optional<std::int64_t> revision = etcd_.transact(
      {{office_key_, 0}, {charter_key_, next.revision}},
      {{office_key_, to_text(office), office.lease}, {charter_key_, wire::encode(next.charter)}});
  if (!revision) {
    revoke_stray_lease();  // A server may have taken the write, and died before saying so.
    return std::nullopt;
  }
  stray_lease_.reset();
  if (!last) office.lineage = *revision;
  own_ = std::move(office);
  return next.charter;
}

Etcd::Lease EtcdArbiter::grant() {
  revoke_stray_lease();
  return stray_lease_.emplace(etcd_.grant(lease_time_));
}

void EtcdArbiter::revoke_stray_lease() {
  if (stray_lease_) etcd_.revoke(*stray_lease_);
  stray_lease_.reset();
}

void EtcdArbiter::erase(const Record& record) {
  etcd_.transact({{charter_key_, record.revision}}, {{charter_key_, std::nullopt}});
}

std::optional<Arbiter::Record> EtcdArbiter::own_record() {
  std::optional<Record> found = record();
  const bool is_own = found && found->lineage == own_.lineage && found->charter.term == own_.term;
  return is_own ? found : std::nullopt;
}

bool EtcdArbiter::renew() {
  if (own_.lease != 0 && etcd_.renew(own_.lease)) return true;
  // The lease ran out while etcd was out of reach. That costs nothing unless another has won since.
  while (const std::optional<Record> current = own_record()) {
    const Etcd::Lease lease = grant();
    if (etcd_.transact({{charter_key_, current->revision}},
                       {{office_key_, to_text(own_), lease}})) {
      own_.lease = lease;
      stray_lease_.reset();
      return true;
    }
  }
  return false;
}

bool EtcdArbiter::amend(const protocol::Charter& charter) {
  // The swap fails only for a rival, or for a write of our own whose answer was lost.
  while (const std::optional<Record> current = own_record()) {
    if (current->charter == charter || etcd_.transact({{charter_key_, current->revision}},
                                                      {{charter_key_, wire::encode(charter)}})) {
      return true;
    }
  }
  return false;
}

bool EtcdArbiter::stand_aside() {
  if (own_.lease != 0) etcd_.revoke(own_.lease);
  own_.lease = 0;
  return own_record().has_value();
}

void EtcdArbiter::resign(bool job_is_over) {
  if (job_is_over) {
    if (const std::optional<Record> current = own_record()) erase(*current);
  }
  if (own_.lease != 0) etcd_.revoke(own_.lease);
}

}  // namespace regroup
