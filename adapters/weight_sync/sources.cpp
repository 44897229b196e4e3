#include "adapters/weight_sync/sources.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup::sync {
namespace {

using namespace std::chrono_literals;

constexpr Duration pause_between_calls = 25ms;
constexpr std::size_t scouts_in_a_round = 4;

}  // namespace

Sources::Sources(Settings settings)
    : settings_(std::move(settings)),
      network_(settings_.start_network()),
      name_(std::stoull(random_key().substr(0, 16), nullptr, 16)),
      bell_(settings_.id),
      loop_(settings_.key) {
  for (const Address& seed : settings_.seeds) refusals_[to_string(seed)] = "";
  loop_.repeat([this] {
    const std::lock_guard lock(mutex_);
    tick();
    return pause_between_calls;
  });
  loop_.start("regroup-sync");
}

Sources::~Sources() {
  loop_.stop([this] {
    const std::lock_guard lock(mutex_);
    for (const auto& [address, source] : sources_) {
      if (source->connection_) source->connection_->send(encode(Goodbye{}));
    }
    while (!sources_.empty()) close(*std::shared_ptr(sources_.begin()->second), "it has ended");
  });
}

std::optional<Sources::Offer> Sources::latest() {
  const std::lock_guard lock(mutex_);
  std::optional<Offer> latest;
  for (const auto& [address, source] : sources_) {
    const Notice& notice = source->news_.notice;
    // A member that has lost its rank goes on offering what it last published.
    if (notice.run == highest_.run && notice.stamp < highest_.stamp) continue;
    if (notice.stamp > (latest ? latest->notice.stamp : 0)) latest = {notice, source};
  }
  if (latest) {
    highest_ = latest->notice;
  } else if (std::ranges::none_of(refusals_, [](auto& seed) { return seed.second.empty(); })) {
    const auto& [address, why] = *refusals_.begin();
    throw UsageError(fmt::format("cannot get weights from {}: {}", address, why));
  }
  return latest;
}

std::optional<std::string> Sources::take_catalog(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  if (catalog_.empty() || catalog_id_ != id) return std::nullopt;
  return std::exchange(catalog_, {});
}

std::shared_ptr<Source> Sources::open(const std::string& address) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Source> source = find_or_add(address);
  stay_with(source);
  return source;
}

void Sources::set_endpoints(const std::set<std::string>& addresses) {
  const std::lock_guard lock(mutex_);
  endpoints_.assign(addresses.begin(), addresses.end());
  for (const auto& [address, source] : sources_) {
    if (addresses.contains(address) || refusals_.contains(address)) continue;
    loop_.post([this, unwanted = source] {
      const std::lock_guard inner(mutex_);
      close(*unwanted, "it is no longer a sender");
    });
  }
}

Source::News Sources::news(const Source& source) const {
  const std::lock_guard lock(mutex_);
  return source.news_;
}

void Sources::send(const std::shared_ptr<Source>& source, Message message) {
  loop_.post([source, text = encode(std::move(message))] {
    if (source->connection_) source->connection_->send(text);
  });
}

void Sources::hang_up(const std::shared_ptr<Source>& source, std::string why) {
  loop_.post([this, source, why = std::move(why)] {
    const std::lock_guard lock(mutex_);
    close(*source, why);
  });
}

void Sources::report_switch(std::int64_t identity) {
  const std::lock_guard lock(mutex_);
  identity_ = identity;
  for (const auto& [address, source] : sources_) {
    if (!source->is_scout_) send(source, Switched{identity});
  }
}

void Sources::wait(Clock::time_point deadline) {
  if (!network_) return bell_.sleep(-1, deadline - Clock::now());
  if (const std::lock_guard lock(mutex_); !lost_lanes_.empty()) {
    for (const int lane : std::exchange(lost_lanes_, {})) {
      for (auto& message : network_->inbox({}, lane).slots) network_->release(message);
    }
    std::vector<MemberId> members;
    for (const auto& [address, source] : sources_) {
      members.push_back(static_cast<MemberId>(source->lane));
    }
    std::ranges::sort(members);
    network_->begin(0, members);
  }
  if (network_->progress() || !network_->arm()) return;
  bell_.sleep(network_->event_fd(), deadline - Clock::now());
}

std::shared_ptr<Source> Sources::find_or_add(const std::string& address) {
  std::shared_ptr<Source>& source = sources_[address];
  if (source) return source;
  source = std::make_shared<Source>(address, ++last_lane_);
  loop_.post([this, fresh = source] {
    const std::lock_guard lock(mutex_);
    if (fresh->news_.failure.empty()) dial(fresh);
  });
  return source;
}

void Sources::stay_with(const std::shared_ptr<Source>& source) {
  if (!std::exchange(source->is_scout_, false)) return;
  loop_.post([this, source] {
    const std::lock_guard lock(mutex_);
    if (source->connection_) greet(*source);
  });
}

void Sources::dial(const std::shared_ptr<Source>& source) {
  // Until close(), the table keeps the source alive, and after it no handler runs.
  Source* called = source.get();
  const auto heard = [this, called](std::string_view text) {
    const std::lock_guard lock(mutex_);
    hear(*std::shared_ptr(sources_.at(called->address)), text);
  };
  const auto closed = [this, called](Connection::Failure failure, const std::string& why) {
    const std::lock_guard lock(mutex_);
    if (const auto seed = refusals_.find(called->address); seed != refusals_.end()) {
      seed->second = failure != Connection::Failure::foreign
                         ? ""
                         : "it is no trainer, or has another key. Give both sides the same "
                           "REGROUP_JOB_KEY: without one, `regroup run` makes up its own";
    }
    close(*std::shared_ptr(sources_.at(called->address)), why);
  };
  Connection& connection = *(source->connection_ = loop_.dial(parse_address(source->address)));
  connection.start({heard, closed});
  if (!source->is_scout_) greet(*source);
}

void Sources::greet(Source& source) {
  Connection& connection = *source.connection_;
  connection.send(encode(Hello{name_, source.lane, network_ ? network_->address() : "",
                               std::chrono::nanoseconds(settings_.timeout).count()}));
  if (identity_ != 0) connection.send(encode(Switched{identity_}));
}

void Sources::hear(Source& source, std::string_view text) {
  std::string refusal;
  try {
    Message message = decode_message(text);
    if (auto* hello = std::get_if<Hello>(&message)) {
      source.news_.hello = std::make_shared<const Hello>(std::move(*hello));
    } else if (const auto* notice = std::get_if<Notice>(&message); notice && source.news_.hello) {
      source.news_.notice = *notice;
      source.news_.has_notice = true;
      if (source.is_scout_) judge_scout(source);
    } else if (const auto* grant = std::get_if<Grant>(&message)) {
      source.news_.grant = *grant;
    } else if (const auto* referral = std::get_if<Referral>(&message)) {
      stay_with(find_or_add(referral->endpoint));
    } else if (auto* catalog = std::get_if<CatalogText>(&message)) {
      catalog_ = std::move(catalog->text);
      catalog_id_ = checksum(catalog_.data(), catalog_.size());
    } else {
      throw Malformed("its message is not a sender's");
    }
    source.last_heard_ = Clock::now();
    bell_.ring();
  } catch (const Malformed& error) {
    close(source, refusal = log::printable(error.what()));
  }
  if (refusals_.contains(source.address)) refusals_[source.address] = refusal;
}

void Sources::judge_scout(Source& scout) {
  const bool is_news = std::ranges::all_of(sources_, [&](const auto& other) {
    return other.second.get() == &scout ||
           other.second->news_.notice.stamp < scout.news_.notice.stamp;
  });
  is_news ? stay_with(sources_.at(scout.address)) : close(scout, "it has nothing new");
}

/// The caller keeps `source` alive.
void Sources::close(Source& source, const std::string& why) {
  if (!source.news_.failure.empty()) return;
  source.news_.failure = why;
  if (source.connection_) std::exchange(source.connection_, nullptr)->close();
  if (network_ && source.news_.hello && !source.is_scout_) lost_lanes_.push_back(source.lane);
  sources_.erase(source.address);
  bell_.ring();
}

void Sources::send_scouts() {
  std::size_t sent = 0;
  for (std::size_t tried = 0; tried < endpoints_.size() && sent < scouts_in_a_round; ++tried) {
    const std::string& endpoint = endpoints_[next_endpoint_++ % endpoints_.size()];
    if (sources_.contains(endpoint)) continue;
    find_or_add(endpoint)->is_scout_ = true;
    ++sent;
  }
}

void Sources::tick() {
  const Clock::time_point now = Clock::now();
  std::vector<std::shared_ptr<Source>> silent;
  for (const auto& [address, source] : sources_) {
    // Counted from a ping, so that a pause of this process is held against nobody.
    if (source->last_heard_ <= source->last_pinged_) {
      if (now - source->last_pinged_ > settings_.timeout) silent.push_back(source);
    } else if (now - source->last_pinged_ > settings_.timeout / 4 && source->connection_) {
      source->last_pinged_ = now;
      source->connection_->send(encode(Ping{}));
    }
  }
  for (const auto& source : silent) {
    close(*source, "it has been silent for " + format_duration(settings_.timeout));
  }
  for (const auto& [address, refusal] : refusals_) find_or_add(address);
  if (now - last_scouted_ > settings_.timeout / 4) {
    last_scouted_ = now;
    send_scouts();
  }
}

}  // namespace regroup::sync
