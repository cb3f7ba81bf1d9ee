#include "net/connection.h"

#include <sys/epoll.h>

#include <utility>

#include "fmt/core.h"
#include "util/log.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Clock = LoopState::Clock;

constexpr std::chrono::seconds kLingerTimeout{1};
// A client that sends or takes a large message more slowly than this is cut off.
constexpr int64_t kSlowestBytesPerSecond = int64_t{64} << 10;
// After this many full batches of output, other connections get their turn.
constexpr int kBatchesPerTurn = 8;

Clock::duration TimeFor(size_t bytes) {
  return std::chrono::microseconds(static_cast<int64_t>(bytes) * 1'000'000 /
                                   kSlowestBytesPerSecond);
}

void Free(std::string& buffer) { std::string().swap(buffer); }

}  // namespace

void LoopState::Warn(std::string_view message) {
  if (now < warn_after) return;
  warn_after = now + std::chrono::seconds(10);
  Log(LogLevel::kWarning, fmt::format("{}: {}", listener.address(), message));
}

Connection::Connection(LoopState& loop, int socket, SSL* tls, std::string peer,
                       const SessionFactory& new_session)
    : loop_(loop),
      stream_(socket, tls),
      peer_(std::move(peer)),
      deadline_(loop.now + loop.request_timeout),
      input_claim_(loop.budget),
      output_claim_(loop.budget),
      session_(new_session(*this)) {
  AwaitRequest();
}

absl::Status Connection::ReserveLargeReply(size_t bytes) {
  if (output_claim_.Resize(output_claim_.bytes() + bytes)) return absl::OkStatus();
  const std::string cause =
      fmt::format("refusing large responses beyond {} unsent", ExactSize(loop_.buffer_limit_bytes));
  loop_.Warn(cause);
  return absl::ResourceExhaustedError(cause);
}

void Connection::Write(std::string&& bytes) {
  if (bytes.size() <= kSmallBufferBytes) {
    output_ += bytes;
    return;
  }
  large_ = std::move(bytes);
  // A part of a value may still own the memory of the whole, which was not reserved.
  if (large_.capacity() > 2 * large_.size()) large_.shrink_to_fit();
}

void Connection::ExtendDeadline(size_t bytes) {
  if (phase_ == Phase::kReceiving) deadline_ += TimeFor(bytes);
}

Connection::Resumer Connection::Suspend() {
  suspended_ = true;
  return [this, mailbox = loop_.mailbox](std::function<void()> task) {
    mailbox->Post([this, task = std::move(task)] {
      suspended_ = false;
      if (phase_ == Phase::kEnded) return loop_.ended.push_back(this);
      if (phase_ == Phase::kSending) phase_ = Phase::kWorking;  // More output gets more time.
      task();
      Pump({});
    });
  };
}

void Connection::ReportRefusedCredentials(std::string_view cause) {
  loop_.listener.ReportRefusedCredentials(peer_, cause);
}

void Connection::OnEvent() {
  if (phase_ == Phase::kEnded) return;
  if (phase_ == Phase::kSending) return Pump({});
  // Input has arrived while a request is being worked on. It stays in the kernel for now, and epoll
  // must stop reporting it. Doing this for every request in advance would cost two system calls.
  if (phase_ == Phase::kWorking) return Await(0);
  Receive();
}

void Connection::CheckDeadline() {
  if (loop_.now >= deadline_) End();
}

void Connection::CloseIfIdle() {
  if (phase_ == Phase::kIdle) End();
}

void Connection::Receive() {
  const Stream::Progress read = stream_.Read(loop_.input);
  if (read.state == Stream::Progress::kEnded) {
    if (!stream_.refusal().empty()) ReportRefusedCredentials(stream_.refusal());
    return End();
  }
  if (read.state == Stream::Progress::kAwaitsRoom) return Await(EPOLLOUT);
  if (read.state == Stream::Progress::kAwaitsInput || phase_ == Phase::kLingering) {
    return Await(EPOLLIN);
  }
  starved_ = false;
  Pump({loop_.input.data(), read.bytes});
}

// Buffers input while a reply waits for room, since a client may send a whole pipeline before it
// reads any reply. Returns whether to go on watching the socket for input.
bool Connection::ReadAhead() {
  const size_t most_bytes = input_.size() + loop_.input.size();
  if (closing_ || most_bytes > session_->ReadAheadBytes() || !input_claim_.Resize(most_bytes)) {
    return false;
  }
  const Stream::Progress read = stream_.Read(loop_.input);
  if (read.state != Stream::Progress::kMoved) return read.state == Stream::Progress::kAwaitsInput;
  input_.append(loop_.input.data(), read.bytes);
  starved_ = false;
  deadline_ += TimeFor(read.bytes);
  return true;
}

// Serves and writes in turns, until the connection has to wait for something. There is `fresh`
// input only when there is no output, and the session is ready.
void Connection::Pump(std::string_view fresh) {
  bool replied = false;
  for (int batches = 0;; ++batches) {
    if (unsent_bytes() > 0) {
      replied = true;
      if (!Flush()) return;
    }
    if (!ready() || starved_ || batches == kBatchesPerTurn) break;
    Serve(std::exchange(fresh, {}));
    if (phase_ == Phase::kEnded) return;
  }
  if (suspended_) {
    Enter(Phase::kWorking, Clock::time_point::max());
    if ((awaited_ & EPOLLOUT) != 0) Await(0);
  } else if (closing_) {
    Linger();
  } else if (!starved_) {
    Enter(Phase::kSending, loop_.now + 2 * loop_.request_timeout);
    Await(EPOLLOUT);
  } else {
    if (replied) phase_ = Phase::kIdle;  // The next request has a time limit of its own.
    AwaitRequest();
  }
}

void Connection::Serve(std::string_view fresh) {
  output_.swap(loop_.output);
  if (input_.empty()) {
    input_ = fresh.substr(session_->Serve(fresh));
  } else {
    served_bytes_ += session_->Serve(std::string_view(input_.append(fresh)).substr(served_bytes_));
    // Erasing the served input after each batch would take quadratic time on a long pipeline.
    if (2 * served_bytes_ >= input_.size() || ready())
      input_.erase(0, std::exchange(served_bytes_, 0));
  }
  starved_ = ready();
  if (output_.empty()) output_.swap(loop_.output);
  if (input_.capacity() > 2 * input_.size() + std::string().capacity()) input_.shrink_to_fit();
  // An unfinished small request plus one more read does not count against the budget, so that small
  // requests are served even when it is used up.
  if (!input_claim_.Resize(input_.size() > 2 * kSmallBufferBytes ? input_.size() : 0)) {
    loop_.Warn("closing connections with large requests, since its buffers are at their limit");
    End();
  }
}

// Returns whether all the output is gone.
bool Connection::Flush() {
  while (unsent_bytes() > 0) {
    const Stream::Progress written =
        stream_.Write(sent_bytes_ < output_.size()
                          ? std::string_view(output_).substr(sent_bytes_)
                          : std::string_view(large_).substr(sent_bytes_ - output_.size()));
    sent_bytes_ += written.bytes;
    if (written.state == Stream::Progress::kMoved) continue;
    if (written.state != Stream::Progress::kAwaitsRoom) {
      End();
      return false;
    }
    if (phase_ != Phase::kSending) {
      Enter(Phase::kSending, loop_.now + 2 * loop_.request_timeout + TimeFor(unsent_bytes()));
      // The borrowed buffer may have grown for another client.
      if (output_.capacity() > 2 * output_.size()) output_.shrink_to_fit();
    }
    Await(ReadAhead() ? EPOLLIN | EPOLLOUT : EPOLLOUT);
    return false;
  }
  if (phase_ == Phase::kSending) phase_ = Phase::kWorking;  // Later output gets its own time.
  sent_bytes_ = 0;
  output_.clear();
  if (output_.capacity() > loop_.output.capacity() && output_.capacity() <= 4 * kOutputBatchBytes) {
    output_.swap(loop_.output);
  }
  Free(output_);
  Free(large_);
  output_claim_.Release();
  return true;
}

void Connection::AwaitRequest() {
  const std::optional<std::chrono::seconds> idle = session_->IdleTimeout();
  if (idle && input_.empty()) {
    if (loop_.draining) return Linger();
    Enter(Phase::kIdle, loop_.now + *idle);
  } else if (phase_ != Phase::kReceiving) {
    Enter(Phase::kReceiving, loop_.now + loop_.request_timeout);
  }
  Await(EPOLLIN);
}

// Closing with input unread would reset the connection, and lose the last reply.
void Connection::Linger() {
  stream_.FinishWriting();
  Enter(Phase::kLingering, loop_.now + kLingerTimeout);
  Await(EPOLLIN);
}

void Connection::Enter(Phase phase, Clock::time_point deadline) {
  phase_ = phase;
  deadline_ = deadline;
}

// With no events the socket leaves epoll, which would otherwise go on reporting a hang-up.
void Connection::Await(uint32_t events) {
  if (events == awaited_) return;
  const int change = events == 0 ? EPOLL_CTL_DEL : awaited_ == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
  epoll_event event = {.events = events, .data = {.ptr = this}};
  if (epoll_ctl(loop_.epoll, change, stream_.socket(), &event) != 0 && events != 0) return End();
  awaited_ = events;
}

void Connection::End() {
  if (phase_ == Phase::kEnded) return;
  Enter(Phase::kEnded, Clock::time_point::max());
  Await(0);
  if (!suspended_) loop_.ended.push_back(this);
}

}  // namespace qs::program
