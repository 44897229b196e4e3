#include "recovery/control/resumable_connection.hpp"

#include <fmt/core.h>

#include <charconv>
#include <sstream>
#include <utility>

#include "src/base/posix.hpp"

namespace regroup {
namespace {

constexpr std::string_view greeting_word = "resume ";

/// Takes the number that `text` begins with, and the space after it.
std::optional<std::uint64_t> take_count(std::string_view& text) {
  std::uint64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(std::min<std::size_t>(end - text.data() + 1, text.size()));
  return count;
}

}  // namespace

std::optional<ResumableConnection::Greeting> ResumableConnection::Greeting::parse(
    std::string_view text) {
  if (!text.starts_with(greeting_word)) return std::nullopt;
  Greeting greeting;
  std::istringstream words{std::string(text.substr(greeting_word.size()))};
  if (!(words >> greeting.token >> greeting.received >> greeting.is_new)) return std::nullopt;
  return greeting;
}

std::shared_ptr<ResumableConnection> ResumableConnection::dial(EventLoop& loop, Address address,
                                                               Duration redial_timeout) {
  auto connection = std::make_shared<ResumableConnection>();
  connection->loop_ = &loop;
  connection->address_ = std::move(address);
  connection->redial_timeout_ = redial_timeout;
  connection->token_ = random_key();
  connection->redial_if_stalled();
  return connection;
}

/// A peer that is only slow or paused does not stall the connection, because its kernel still
/// acknowledges what is sent.
void ResumableConnection::redial_if_stalled() {
  if (is_closed_) return;
  if (is_stalled() && !attempt_) redial();
  loop_->after(redial_timeout_ / 4, [weak = weak_from_this()] {
    if (const std::shared_ptr<ResumableConnection> self = weak.lock()) self->redial_if_stalled();
  });
}

void ResumableConnection::redial() {
  attempt_ = loop_->dial(address_, redial_timeout_);
  attempt_->start(
      {[this](std::string_view text) { on_answer(text); },
       [this](Failure failure, const std::string& why) { on_attempt_failed(failure, why); }});
  attempt_->send(fmt::format("{}{} {} {:d}", greeting_word, token_, received_, is_new_));
  // The count in the greeting must stay true until the answer, so the old connection is dropped.
  if (connection_) std::exchange(connection_, nullptr)->reset();
}

void ResumableConnection::on_answer(std::string_view text) {
  const std::shared_ptr<ResumableConnection> self = shared_from_this();
  const std::optional<std::uint64_t> count = take_count(text);
  is_new_ = false;
  if (!count || !attach(attempt_, *count))
    return fail(Failure::closed, "it no longer knows this connection");
  attempt_.reset();
}

void ResumableConnection::on_attempt_failed(Failure failure, const std::string& why) {
  attempt_.reset();
  if (is_new_ || failure == Failure::foreign) fail(failure, why);
}

void ResumableConnection::resume(const std::shared_ptr<Connection>& connection,
                                 const Greeting& greeting) {
  const std::shared_ptr<ResumableConnection> self = shared_from_this();
  connection->send(std::to_string(received_));
  if (attach(connection, greeting.received)) return;
  // The count is outdated: the caller has given this attempt up, and a later one has overtaken it.
  connection->reset();
}

bool ResumableConnection::attach(std::shared_ptr<Connection> connection, std::uint64_t confirmed) {
  if (!confirm(confirmed)) return false;
  // Reset the old connection, because the peer would take an orderly close as final.
  if (const auto old = std::exchange(connection_, std::move(connection))) old->reset();
  connection_->start({[this](std::string_view text) { on_message(text); },
                      [this](Failure failure, const std::string& why) {
                        connection_.reset();
                        if (failure == Failure::closed) fail(failure, why);
                      }});
  for (const auto& [head, body] : unconfirmed_) {
    connection_->send_shared(fmt::format("{} {}", received_, head), body);
  }
  return true;
}

void ResumableConnection::send_shared(std::string head, Text body) {
  if (is_closed_) return;
  if (connection_) connection_->send_shared(fmt::format("{} {}", received_, head), body);
  unconfirmed_.emplace_back(std::move(head), std::move(body));
}

void ResumableConnection::on_message(std::string_view text) {
  const std::shared_ptr<ResumableConnection> self = shared_from_this();
  const std::optional<std::uint64_t> count = take_count(text);
  if (!count || !confirm(*count)) return fail(Failure::closed, "it has lost count");
  ++received_;
  handlers_.message(text);
}

bool ResumableConnection::confirm(std::uint64_t count) {
  if (count < confirmed_ || count - confirmed_ > unconfirmed_.size()) return false;
  for (; confirmed_ < count; ++confirmed_) unconfirmed_.pop_front();
  return true;
}

void ResumableConnection::close() {
  is_closed_ = true;
  if (attempt_) std::exchange(attempt_, nullptr)->reset();
  if (connection_) std::exchange(connection_, nullptr)->close();
}

void ResumableConnection::reset() {
  if (connection_) std::exchange(connection_, nullptr)->reset();
  close();
}

void ResumableConnection::fail(Failure failure, const std::string& why) {
  const std::shared_ptr<ResumableConnection> self = shared_from_this();
  close();
  handlers_.closed(failure, why);
}

}  // namespace regroup
