// One client's connection: its buffers, its deadline, and when it reads and writes.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "net/buffer_budget.h"
#include "net/mailbox.h"
#include "net/session.h"
#include "net/stream.h"
#include "qs/listener.h"

namespace qs::program {

// What the connections of one server share. Only its thread touches this.
struct LoopState {
  using Clock = std::chrono::steady_clock;

  // Logs at most once in ten seconds, since an overload must not flood the log as well.
  void Warn(std::string_view message);

  Listener& listener;
  const Clock::duration request_timeout;
  const size_t buffer_limit_bytes;
  BufferBudget budget{buffer_limit_bytes};
  const std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
  int epoll = -1;
  Clock::time_point now = Clock::now();  // Read once for each round of events.
  Clock::time_point warn_after = {};
  bool draining = false;
  std::vector<Connection*> ended = {};  // For the server to destroy after this round.
  // Lent to the connection that is being served, so that an idle one holds no buffer.
  std::array<char, kSmallBufferBytes> input = {};
  std::string output = {};
};

class Connection {
 public:
  // Runs a task on the connection's thread, and then goes on serving. Call it once, from any
  // thread. After the server has stopped, it drops the task.
  using Resumer = std::function<void(std::function<void()>)>;

  // Takes over `socket` and `tls`, which is null for plain text.
  Connection(LoopState& loop, int socket, SSL* tls, std::string peer,
             const SessionFactory& new_session);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // These are for the session.

  // Whether to take another request. False while a client has much left to read.
  bool ready() const {
    return !suspended_ && !closing_ && large_.empty() && output_.size() < kOutputBatchBytes;
  }
  // Append small replies here. All that one Serve appends goes out in one write.
  std::string& output() { return output_; }
  // Call it before keeping a reply of `bytes`. ResourceExhausted if there is no room for it.
  absl::Status ReserveReply(size_t bytes) {
    return bytes <= kSmallBufferBytes ? absl::OkStatus() : ReserveLargeReply(bytes);
  }
  // Appends to the output, without copying a large reply. Append nothing more until ready().
  void Write(std::string&& bytes);
  // For memory that the session holds on the client's behalf.
  BufferBudget& budget() { return loop_.budget; }
  // Gives a request in progress the time that `bytes` more of it may take.
  void ExtendDeadline(size_t bytes);

  // Serves nothing more until the result is called. The connection lasts until then even if the
  // client leaves, so the limit on connections also bounds the work that is queued elsewhere.
  Resumer Suspend();
  void CloseAfterOutput() { closing_ = true; }

  bool draining() const { return loop_.draining; }
  int socket() const { return stream_.socket(); }
  const std::vector<std::string>& peer_names() const { return stream_.peer_names(); }
  // `cause` must not vary with the caller.
  void ReportRefusedCredentials(std::string_view cause);

  // These are for the server.

  void OnEvent();
  void CheckDeadline();
  void CloseIfIdle();

 private:
  static constexpr size_t kOutputBatchBytes = size_t{64} << 10;

  // What the deadline is for.
  enum class Phase : uint8_t { kIdle, kReceiving, kWorking, kSending, kLingering, kEnded };

  absl::Status ReserveLargeReply(size_t bytes);
  void Receive();
  bool ReadAhead();
  void Pump(std::string_view fresh);
  void Serve(std::string_view fresh);
  bool Flush();
  void AwaitRequest();
  void Linger();
  void Enter(Phase phase, LoopState::Clock::time_point deadline);
  void Await(uint32_t events);
  void End();
  size_t unsent_bytes() const { return output_.size() + large_.size() - sent_bytes_; }

  LoopState& loop_;
  Stream stream_;
  const std::string peer_;
  Phase phase_ = Phase::kReceiving;
  LoopState::Clock::time_point deadline_;
  uint32_t awaited_ = 0;  // The events that epoll watches for.
  bool suspended_ = false;
  bool closing_ = false;
  bool starved_ = true;  // The session has done all that it can with `input_`.
  std::string input_;
  size_t served_bytes_ = 0;  // Of `input_`.
  BufferBudget::Claim input_claim_;
  std::string output_;
  std::string large_;      // Follows `output_`.
  size_t sent_bytes_ = 0;  // Of those two.
  BufferBudget::Claim output_claim_;
  const std::unique_ptr<Session> session_;
};

}  // namespace qs::program
