#include "recovery/control/resumable_connection.hpp"

#include <fmt/core.h>

#include <charconv>
#include <sstream>
#include <utility>

#include "src/base/posix.hpp"

namespace regroup {
namespace {

constexpr std::string_view greeting_word = "line ";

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
                                                               Duration patience) {
  auto line = std::make_shared<ResumableConnection>();
  line->loop_ = &loop;
  line->address_ = std::move(address);
  line->patience_ = patience;
  line->token_ = random_key();
  line->watch();
  return line;
}

/// A peer that is only slow or paused has its kernel take what is sent, and is left in peace.
void ResumableConnection::watch() {
  if (is_closed_) return;
  if (is_stalled() && !call_) call();
  loop_->after(patience_ / 4, [line = weak_from_this()] {
    if (const std::shared_ptr<ResumableConnection> self = line.lock()) self->watch();
  });
}

void ResumableConnection::call() {
  call_ = loop_->dial(address_, patience_);
  call_->start({[this](std::string_view text) { hear_answer(text); },
                [this](Failure failure, const std::string& why) { lose_call(failure, why); }});
  call_->send(fmt::format("{}{} {} {:d}", greeting_word, token_, received_, is_new_));
  // The count must hold until the answer, so nothing more is heard on the old connection.
  if (connection_) std::exchange(connection_, nullptr)->reset();
}

void ResumableConnection::hear_answer(std::string_view text) {
  const std::shared_ptr<ResumableConnection> self = shared_from_this();
  const std::optional<std::uint64_t> count = take_count(text);
  is_new_ = false;
  if (!count || !attach(call_, *count))
    return fail(Failure::closed, "it no longer knows this line");
  call_.reset();
}

void ResumableConnection::lose_call(Failure failure, const std::string& why) {
  call_.reset();
  if (is_new_ || failure == Failure::foreign) fail(failure, why);
}

void ResumableConnection::answer(std::shared_ptr<Connection> connection, const Greeting& greeting) {
  const std::shared_ptr<ResumableConnection> self = shared_from_this();
  connection->send(std::to_string(received_));
  if (attach(connection, greeting.received)) return;
  connection->reset();  // A call that the caller has given up, and that a later one has overtaken.
}

bool ResumableConnection::attach(std::shared_ptr<Connection> connection, std::uint64_t confirmed) {
  if (!confirm(confirmed)) return false;
  // A hang-up on the old connection would read as the end of the line.
  if (const auto old = std::exchange(connection_, std::move(connection))) old->reset();
  connection_->start({[this](std::string_view text) { hear(text); },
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

void ResumableConnection::hear(std::string_view text) {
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
  if (call_) std::exchange(call_, nullptr)->reset();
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
